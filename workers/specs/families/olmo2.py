"""OLMo 2: Llama with norms after each block rather than before, and a norm over all query heads and all key heads."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard, Slice, Slices
from lockstep.workers.layers.sublayer import Forward
from lockstep.workers.ops.linear import Matrix
from lockstep.workers.ops.operation import Rows, Tensor, operation
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.families import llama
from lockstep.workers.specs.family import Source
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.weights import join


class _Span(NamedTuple):
    """The columns that a rank counts towards one norm, and that norm's width over all ranks."""

    start: int
    stop: int
    width: int


@operation(widths=lambda qkv, spans: len(spans))
def mean_squares(qkv: Rows, spans: tuple[_Span, ...]) -> Rows:
    """Return this rank's terms of the mean squares, in float32.

    A GPU orders a sum by the number of rows. In float64 that all but never shows once it is rounded.
    """
    import torch

    sums = [qkv[:, start:stop].float().square().sum(1, dtype=torch.float64) / width for start, stop, width in spans]
    return torch.stack(sums, 1).float()


@operation()
def norm_across_heads(qkv: Rows, squares: Rows, query_width: int, weight: Tensor, eps: float) -> Rows:
    """`weight` covers the queries and then the keys. The values stay as they are."""
    normed, shrink = qkv.float().clone(), (squares + eps).rsqrt()
    normed[:, :query_width] *= shrink[:, :1]
    normed[:, query_width : len(weight)] *= shrink[:, 1:]
    normed[:, : len(weight)] *= weight
    return normed.to(qkv.dtype)


@dataclass(frozen=True)
class Olmo2Attention(Attention):
    eps: float = 1e-5

    @property
    def has_key_bias(self) -> bool:
        return False  # Any bias comes before the norm.

    def slices(self, hidden_size: int, shard: Shard) -> Slices:
        slices = super().slices(hidden_size, shard)
        return slices | {"query_norm": Slice(slices["query"].outputs), "key_norm": Slice(slices["key"].outputs)}

    def load_projection(self, parts: Parts, qkv: Matrix) -> Forward:
        ops, project, heads = parts.ops, super().load_projection(parts, qkv), self.heads(parts.shard)
        query_width, key_width = heads.queries * heads.size, heads.kv * heads.size
        counted_earlier = heads.size if heads.skipped else 0  # The rank before has a copy of this KV head.
        spans = (
            _Span(0, query_width, self.num_heads * heads.size),
            _Span(query_width + counted_earlier, query_width + key_width, self.num_kv_heads * heads.size),
        )
        gains = join([parts.read(role).values for role in ("query_norm", "key_norm")])
        weight = ops.load_vector(gains, norm_across_heads)

        def forward(x: Rows) -> Rows:
            x = project(x)
            squares = ops.all_reduce(ops.run(mean_squares, x, spans))
            return ops.run(norm_across_heads, x, squares, query_width, weight, self.eps)

        return forward


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(vocab_size=50304, rms_norm_eps=1e-5)
    norm = llama.read_norm(config)
    attention = Olmo2Attention(**vars(llama.with_biases(llama.read_attention(config), config)), eps=norm.eps)
    spec = llama.read_model(config, attention).with_layers(input_norm=None, output_norm=norm)
    return replace(spec, overflows_float16=True)


FAMILY = llama.FAMILY.variant(
    read_spec,
    attention_out_norm=Source("layers.{layer}.post_attention_layernorm"),
    mlp_out_norm=Source("layers.{layer}.post_feedforward_layernorm"),
)
