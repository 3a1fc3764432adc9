"""What a layer is built from: its rank's weights, handed to the back end.

A replacement rank builds its layers in the same way, but is handed the results of these calls from kept memory.
So a layer reads its weights through them alone, and leaves large ones to the calls that load them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.workers.layers.slices import Shard, Slices
from lockstep.workers.ops.cache import LayerCache, Pages
from lockstep.workers.ops.interface import AnyOperation, Ops
from lockstep.workers.ops.linear import Matrix, linear, linear_by_head
from lockstep.workers.weights import DTYPES, Array, Weight, WeightSource, convert, stack


@dataclass(frozen=True)
class Parts:
    ops: Ops
    weights: WeightSource
    shard: Shard
    slices: Slices
    layer: int
    cache_place: tuple[int, int]
    """See `CacheLayout.places`."""
    max_model_len: int
    rope_switch: int | None

    def read(self, *roles: str, expert: int = 0) -> Weight:
        """Several roles make one matrix, which gives all their outputs side by side."""
        return self.ops.keep(lambda: stack(*(self.weights.read(role, self.layer, expert) for role in roles)))

    def floats(self, role: str) -> Array:
        """Read a vector in float32."""
        return convert(self.read(role).values, DTYPES["float32"])

    def matrix(self, *roles: str, operation: AnyOperation = linear) -> Matrix:
        matrix: Matrix = self.ops.keep(lambda: self.ops.load_matrix(self.read(*roles), operation))
        return matrix

    def matrix_and_bias(self, *roles: str) -> tuple[Matrix, Array]:
        """Return a matrix that adds no bias, and the bias in float32."""

        def load() -> tuple[Matrix, Array]:
            weight = self.read(*roles)
            assert weight.bias is not None
            return self.ops.load_matrix(weight._replace(bias=None), linear), convert(weight.bias, DTYPES["float32"])

        return self.ops.keep(load)

    def experts(self, *roles: str, operation: AnyOperation) -> Any:
        held = self.slices[roles[0]].held_experts
        weights = (self.read(*roles, expert=expert) for expert in held)
        return self.ops.keep(lambda: self.ops.load_experts(weights, len(held), operation))

    def by_head(self, read: Callable[[], Array]) -> Any:
        """Load the [heads, outputs, inputs] that `read` gives, for `linear_by_head`."""

        def load() -> Any:
            matrices = read()
            return self.ops.load_experts((Weight(each, None) for each in matrices), len(matrices), linear_by_head)

        return self.ops.keep(load)

    def cache(self, pages: Pages, operation: AnyOperation) -> LayerCache:
        return LayerCache(self.ops.load_cache(pages, operation), *self.cache_place)
