"""The decoder that every family runs as, written once against the operations of a back end."""

from itertools import pairwise
from typing import Generic

from lockstep.workers.backends.interface import Bias, Experts, Matrix, Norm, Ops, Rows
from lockstep.workers.loading.tensors import DTYPES, Weight, WeightSource, convert, stack
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import QKV, experts_with


class _Parts(Generic[Rows, Matrix, Norm, Experts, Bias]):
    """Hands one layer's weights to the back end."""

    def __init__(
        self, spec: ModelSpec, weights: WeightSource, ops: Ops[Rows, Matrix, Norm, Experts, Bias], layer: int = 0
    ) -> None:
        self.spec, self.ops, self.layer, self._weights = spec, ops, layer, weights

    def stacked(self, *roles: str) -> Weight:
        return stack(*(self._weights.read(role, self.layer) for role in roles))

    def matrix(self, *roles: str) -> Matrix:
        return self.ops.load_matrix(self.stacked(*roles))

    def experts(self, *roles: str) -> Experts:
        return self.ops.load_experts(
            stack(*(self._weights.read(role, self.layer, expert) for role in roles))
            for expert in experts_with(self.spec, roles[0])
        )

    def norm(self, role: str) -> Norm:
        weight = self._weights.read(role, self.layer)
        if self.spec.norm_offset:
            weight = Weight(convert(weight.values, DTYPES["float32"]) + self.spec.norm_offset, weight.bias)
        return self.ops.load_norm(weight)


class Attention(Generic[Rows, Matrix, Norm, Experts, Bias]):
    def __init__(self, parts: _Parts[Rows, Matrix, Norm, Experts, Bias]) -> None:
        self._ops, self._layer = parts.ops, parts.layer
        qkv, self._bias = parts.stacked(*QKV), None
        if parts.spec.has_key_bias and qkv.bias is not None:
            self._bias = parts.ops.load_qkv_bias(convert(qkv.bias, DTYPES["float32"]), parts.layer)
            qkv = qkv._replace(bias=None)
        self._qkv, self._out = parts.ops.load_matrix(qkv), parts.matrix("attention_out")
        self._head_norms = (parts.norm("query_norm"), parts.norm("key_norm")) if parts.spec.head_norms else None

    def attend(self, x: Rows) -> Rows:
        return self._ops.attend(self._ops.linear(x, self._qkv), self._layer, self._head_norms, self._bias)

    def project(self, attended: Rows) -> Rows:
        """Like each MLP, return this rank's term of a sum over the ranks."""
        return self._ops.linear(attended, self._out)


class Mlp(Generic[Rows, Matrix, Norm, Experts, Bias]):
    def __init__(self, parts: _Parts[Rows, Matrix, Norm, Experts, Bias]) -> None:
        self._ops = parts.ops
        self._in = parts.matrix("gate", "up") if parts.spec.gated_mlp else parts.matrix("up")
        self._out = parts.matrix("down")

    def __call__(self, x: Rows) -> Rows:
        return self._ops.linear(self._ops.activate(self._ops.linear(x, self._in)), self._out)


class ExpertMlps(Generic[Rows, Matrix, Norm, Experts, Bias]):
    def __init__(self, parts: _Parts[Rows, Matrix, Norm, Experts, Bias]) -> None:
        self._ops, self._router = parts.ops, parts.matrix("router")
        self._in, self._out = parts.experts("expert_gate", "expert_up"), parts.experts("expert_down")

    def __call__(self, x: Rows) -> Rows:
        return self._ops.mix_experts(x, self._ops.linear(x, self._router), self._in, self._out)


class Layer(Generic[Rows, Matrix, Norm, Experts, Bias]):
    def __init__(self, parts: _Parts[Rows, Matrix, Norm, Experts, Bias]) -> None:
        spec = parts.spec
        self._ops, self._parallel = parts.ops, spec.parallel_residual
        self._attention_norm, self._attention = parts.norm("attention_norm"), Attention(parts)
        self._mlp_norm = parts.norm("mlp_norm")
        self._mlp = ExpertMlps(parts) if parts.layer in spec.expert_layers else Mlp(parts)
        self._attention_out_norm = parts.norm("attention_out_norm") if spec.output_norms else None
        self._mlp_out_norm = parts.norm("mlp_out_norm") if spec.output_norms else None

    def attend(self, x: Rows, residual: Rows | None) -> tuple[Rows, Rows]:
        """Return the heads' outputs, and the stream. That comes as `x + residual`: a norm adds them as it reads."""
        x, residual = self._ops.add_norm(x, residual, self._attention_norm)
        return self._attention.attend(x), residual

    def conclude(self, attended: Rows, residual: Rows) -> tuple[Rows, Rows]:
        """Do the rest of the layer, in which each row is by itself. Return the stream's two terms."""
        ops = self._ops
        x = self._attention.project(attended)
        if self._parallel:
            beside, residual = ops.add_norm(residual, None, self._mlp_norm)
            return ops.all_reduce(ops.add(x, self._mlp(beside))), residual
        x, residual = ops.add_norm(self._sum(x, self._attention_out_norm), residual, self._mlp_norm)
        return self._sum(self._mlp(x), self._mlp_out_norm), residual

    def _sum(self, term: Rows, norm: Norm | None) -> Rows:
        x = self._ops.all_reduce(term)
        return x if norm is None else self._ops.add_norm(x, None, norm)[0]


class Decoder(Generic[Rows, Matrix, Norm, Experts, Bias]):
    """One rank's shard. Every rank holds the whole residual stream, and all-reduces keep it so."""

    def __init__(self, spec: ModelSpec, weights: WeightSource, ops: Ops[Rows, Matrix, Norm, Experts, Bias]) -> None:
        parts = _Parts(spec, weights, ops)
        self._ops, self._logit_cap = ops, spec.logit_cap
        self._embedding = parts.matrix("embedding")
        self._positions = parts.matrix("positions") if spec.rope_frequencies is None else None
        self._layers = [Layer(_Parts(spec, weights, ops, layer)) for layer in range(spec.num_layers)]
        self._final_norm = parts.norm("final_norm")
        self._head = self._embedding if spec.tied_embeddings else parts.matrix("head")

    def forward(self) -> Rows:
        """Run the back end's current batch, filling the KV cache. Returns [tokens, hidden size]."""
        return self.conclude(*self.fill_cache())

    def fill_cache(self) -> tuple[Rows, Rows]:
        """Run as far as the last layer's attention. Only the rows that need logits have to `conclude`."""
        ops = self._ops
        rows = self._layers[0].attend(ops.all_reduce(ops.embed(self._embedding, self._positions)), None)
        for layer, following in pairwise(self._layers):
            rows = layer.conclude(*rows)
            rows = following.attend(*rows)
        return rows

    def conclude(self, attended: Rows, residual: Rows) -> Rows:
        return self._ops.add_norm(*self._layers[-1].conclude(attended, residual), self._final_norm)[0]

    def logits(self, hidden: Rows) -> Rows:
        """Return [rows, vocabulary], whole on every rank."""
        x = self._ops.linear(hidden, self._head)
        return self._ops.gather_vocab(x if self._logit_cap is None else self._ops.soft_cap(x, self._logit_cap))
