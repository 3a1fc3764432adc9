"""A layer: a token mixer and a feed-forward block, with their norms, around the residual stream."""

from dataclasses import dataclass, replace

from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard, Slices, whole
from lockstep.workers.layers.sublayer import Mixer, Sublayer
from lockstep.workers.ops.elementwise import add, scale
from lockstep.workers.ops.norm import Norm, add_norm
from lockstep.workers.ops.operation import Rows

_INPUT_NORMS, _OUTPUT_NORMS = ("attention_norm", "mlp_norm"), ("attention_out_norm", "mlp_out_norm")


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    feed_forward: Sublayer
    input_norm: NormSpec | None
    """Of what each sublayer reads."""
    output_norm: NormSpec | None = None
    """Of what each sublayer adds to the stream."""
    output_scale: float = 1.0
    parallel: bool = False
    """Whether the feed-forward block reads the layer's input, beside the mixer, rather than after it."""

    def __post_init__(self) -> None:
        assert not self.parallel or (self.input_norm and not self.output_norm), (
            "parallel sublayers share one all-reduce"
        )

    @property
    def sublayers(self) -> tuple[Sublayer, Sublayer]:
        return self.mixer, self.feed_forward

    def miniature(self, shard: Shard) -> "LayerSpec":
        return replace(self, mixer=self.mixer.miniature(shard), feed_forward=self.feed_forward.miniature(shard))

    def slices(self, hidden_size: int, shard: Shard) -> Slices:
        slices = self.mixer.slices(hidden_size, shard) | self.feed_forward.slices(hidden_size, shard)
        for roles, norm in ((_INPUT_NORMS, self.input_norm), (_OUTPUT_NORMS, self.output_norm)):
            slices |= dict.fromkeys(roles, norm.slice(whole(hidden_size))) if norm else {}
        return slices


class Layer:
    """The stream comes and goes as two terms, `x + residual`, since a norm can add them as it reads."""

    def __init__(self, spec: LayerSpec, parts: Parts) -> None:
        self._spec, self._ops = spec, parts.ops
        self._mixer, self._feed_forward = spec.mixer.load(parts), spec.feed_forward.load(parts)
        self._input_norms, self._output_norms = (
            [norm.load(parts, role) if norm else None for role in roles]
            for roles, norm in ((_INPUT_NORMS, spec.input_norm), (_OUTPUT_NORMS, spec.output_norm))
        )

    def __call__(self, x: Rows, residual: Rows | None) -> tuple[Rows, Rows]:
        x, residual = self._read(x, residual, self._input_norms[0])
        x = self._mixer(x)
        if self._spec.parallel:
            beside, residual = self._read(residual, None, self._input_norms[1])
            return self._sum(self._ops.run(add, x, self._feed_forward(beside)), None), residual
        x, residual = self._read(self._sum(x, self._output_norms[0]), residual, self._input_norms[1])
        return self._sum(self._feed_forward(x), self._output_norms[1]), residual

    def _read(self, x: Rows, residual: Rows | None, norm: Norm | None) -> tuple[Rows, Rows]:
        """Return a sublayer's input, and the stream."""
        if norm is not None:
            return self._ops.run(add_norm, x, residual, norm)
        stream = x if residual is None else self._ops.run(add, x, residual)
        return stream, stream

    def _sum(self, term: Rows, norm: Norm | None) -> Rows:
        x = self._ops.all_reduce(term)
        if norm is not None:
            x, _ = self._ops.run(add_norm, x, None, norm)
        return x if self._spec.output_scale == 1 else self._ops.run(scale, x, self._spec.output_scale)
