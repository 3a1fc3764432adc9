"""A norm's weights."""

from dataclasses import dataclass
from typing import Literal

from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Axis, Slice
from lockstep.workers.ops.interface import AnyOperation
from lockstep.workers.ops.norm import Norm, add_norm
from lockstep.workers.weights import DTYPES, convert


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    """A layer norm has a bias."""
    eps: float
    offset: float = 0.0
    """Added to the stored weight."""

    def slice(self, axis: Axis) -> Slice:
        return Slice(axis, has_bias=self.kind == "layer")

    def load(self, parts: Parts, role: str, operation: AnyOperation = add_norm) -> Norm:
        stored = parts.read(role)
        weight = parts.ops.load_vector(convert(stored.values, DTYPES["float32"]) + self.offset, operation)
        bias = None if stored.bias is None else parts.ops.load_vector(stored.bias, operation)
        return Norm(weight, bias, self.eps, centred=self.kind == "layer")
