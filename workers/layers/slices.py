"""How a weight is divided among ranks. The loader, the layers and the planner all read these declarations.

A weight is known by its role, such as `query` or `down`, and is a matrix [outputs, inputs] or a vector.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_FEWEST_UNITS = {128: 16, 64: 16, 32: 8, 8: 16}
"""That a rank must get. A cut within a group of 32 quantized weights costs more than a less even share."""


class Axis(NamedTuple):
    """One dimension of a weight, and the part of it that a rank holds."""

    size: int
    part: range
    head_size: int = 1
    """If it is made of heads."""

    @classmethod
    def of_heads(cls, count: int, held: range, size: int) -> "Axis":
        return cls(count * size, range(held.start * size, held.stop * size), size)


def whole(size: int) -> Axis:
    return Axis(size, range(size))


@dataclass(frozen=True)
class Shard:
    """One of `size` ranks that share each layer."""

    rank: int = 0
    size: int = 1

    def split(self, total: int, unit: int = 1) -> Axis:
        """Cut `total` at multiples of `unit` into runs as even as possible, the longer ones first."""
        each, extra = divmod(-(-total // unit), self.size)
        start, stop = (min(total, unit * (rank * each + min(rank, extra))) for rank in (self.rank, self.rank + 1))
        return Axis(total, range(start, stop))

    def split_aligned(self, total: int) -> Axis:
        """Cut at the widest alignment that keeps the parts near even, as matmuls are faster on round sizes."""
        units = (unit for unit, fewest in _FEWEST_UNITS.items() if total >= fewest * unit * self.size)
        return self.split(total, next(units, 1))

    @property
    def adds_biases(self) -> bool:
        """Outputs that the ranks add up get their bias on one rank alone."""
        return self.rank == 0


@dataclass(frozen=True)
class Slice:
    """One rank's part of one role's weight."""

    outputs: Axis
    inputs: Axis | None = None
    """None for a vector."""
    has_bias: bool = False
    """Whether this rank holds the bias of its outputs."""
    experts: int = 1
    """How many weights of this shape the rank holds in this role."""
    first_expert: int = 0
    """The number of the first among all of the layer's."""
    quantizable: bool = True
    """Whether a back end may be given it quantized, if it is a matrix."""
    is_counted: bool = True
    """Whether it is among the parameters that transformers counts. A buffer is not, and nor is a copy."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole weight."""
        return tuple(axis.size for axis in (self.outputs, self.inputs) if axis)

    @property
    def ranges(self) -> tuple[range, ...]:
        return tuple(axis.part for axis in (self.outputs, self.inputs) if axis)

    @property
    def held_experts(self) -> range:
        return range(self.first_expert, self.first_expert + self.experts)

    @property
    def size(self) -> int:
        """Of one expert's."""
        return math.prod(map(len, self.ranges)) + self.has_bias * len(self.outputs.part)


Slices = dict[str, Slice]
"""By role."""
