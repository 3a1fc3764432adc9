"""The decoder that every family runs as, written once against the operations of a back end."""

from dataclasses import dataclass
from typing import Generic

from workers.backends.interface import Matrix, Norm, Ops, Rows
from workers.loading.tensors import WeightSource, stack
from workers.models.spec import ModelSpec


@dataclass(frozen=True)
class Layer(Generic[Matrix, Norm]):
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


class Decoder(Generic[Rows, Matrix, Norm]):
    """One rank's shard. Every rank holds the whole residual stream, and two all-reduces a layer keep it so."""

    def __init__(self, spec: ModelSpec, weights: WeightSource, ops: Ops[Rows, Matrix, Norm]) -> None:
        def matrix(*roles: str, layer: int = 0) -> Matrix:
            return ops.load_matrix(stack(*(weights.read(role, layer) for role in roles)))

        self._ops = ops
        self._embedding = matrix("embedding")
        self._positions = matrix("positions") if spec.rope_frequencies is None else None
        self._layers = [
            Layer(
                attention_norm=ops.load_norm(weights.read("attention_norm", layer)),
                qkv=matrix("query", "key", "value", layer=layer),
                attention_out=matrix("attention_out", layer=layer),
                mlp_norm=ops.load_norm(weights.read("mlp_norm", layer)),
                mlp_in=matrix("gate", "up", layer=layer) if spec.gated_mlp else matrix("up", layer=layer),
                mlp_out=matrix("down", layer=layer),
            )
            for layer in range(spec.num_layers)
        ]
        self._final_norm = ops.load_norm(weights.read("final_norm"))
        self._head = self._embedding if spec.tied_embeddings else matrix("head")

    def forward(self) -> Rows:
        """Run the back end's current batch, filling the KV cache. Returns [tokens, hidden size]."""
        ops = self._ops
        x, residual = ops.all_reduce(ops.embed(self._embedding, self._positions)), None
        for index, layer in enumerate(self._layers):
            x, residual = ops.add_norm(x, residual, layer.attention_norm)
            x = ops.attend(ops.linear(x, layer.qkv), index)
            x = ops.all_reduce(ops.linear(x, layer.attention_out))
            x, residual = ops.add_norm(x, residual, layer.mlp_norm)
            x = ops.activate(ops.linear(x, layer.mlp_in))
            x = ops.all_reduce(ops.linear(x, layer.mlp_out))
        return ops.add_norm(x, residual, self._final_norm)[0]

    def logits(self, hidden: Rows) -> Rows:
        """Return [rows, vocabulary], whole on every rank."""
        return self._ops.gather_vocab(self._ops.linear(hidden, self._head))
