"""The calls that a model makes, found by running it on widths alone. No matrix is read, and torch is not needed.

The kernel check, the GPU's warm-up and the list of slow operations all follow from these.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lockstep.workers.decoder.encoder import model_class
from lockstep.workers.layers.adapted_parts import is_adaptable
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard
from lockstep.workers.memory.interface import Memory
from lockstep.workers.ops.cache import CacheFormat, Pages
from lockstep.workers.ops.elementwise import activate
from lockstep.workers.ops.experts import mix_experts
from lockstep.workers.ops.interface import AnyOperation, GivenRows, Ops
from lockstep.workers.ops.linear import linear
from lockstep.workers.ops.lora import MatrixName
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import Array, Weight, WeightSource


class Width(int):
    """Stands for rows."""


@dataclass(frozen=True)
class MatrixShape:
    """Stands for a matrix, or for those of a layer's experts."""

    outputs: int
    inputs: int


class Call(NamedTuple):
    operation: AnyOperation
    arguments: tuple[Any, ...]

    def run(self, ops: Ops, *rows: Any) -> Any:
        """Make the call with `rows` in place of its widths. Its matrices must have been put in."""
        given = iter(rows)
        return ops.run(self.operation, *(next(given) if isinstance(each, Width) else each for each in self.arguments))

    @property
    def widths(self) -> list[int]:
        return [each for each in self.arguments if isinstance(each, Width)]


def trace(
    spec: ModelSpec, shard: Shard, max_model_len: int, vectors: WeightSource, ops: Ops | None = None
) -> list[Call]:
    """Run one layer of each kind. Vectors, tables and caches are loaded for `ops`, so that the calls can be made."""
    tracer, distinct = _Tracer(ops), {spec.layers[index]: index for index in spec.held_layers}
    model = model_class(spec)(spec, shard, max_model_len, vectors, tracer, distinct.values(), _TracedParts)
    hidden = model.forward()
    if spec.is_last_stage and not spec.pooling:
        model.logits(hidden)
    return tracer.calls


@lru_cache(maxsize=8)
def adaptable_matrices(spec: ModelSpec) -> list[MatrixName]:
    """List the matrices that `AdaptedParts` gives adapters to."""
    whole = replace(spec, stage=None)
    tracer, weights = _Tracer(None), _Zeros(ModelSlices(whole, Shard()))
    model_class(spec)(whole, Shard(), 1, weights, tracer, spec.distinct_layers.values(), _TracedParts)
    like = {layer: spec.distinct_layers[spec.layers[layer]] for layer in spec.held_layers}
    return [(layer, roles) for layer, other in like.items() for traced, roles in tracer.adaptable if traced == other]


class _Zeros(NamedTuple):
    slices: ModelSlices

    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight:
        part = self.slices[layer][role]
        values = np.zeros(part.shape, np.float32)
        return Weight(values, np.zeros(len(values), np.float32) if part.has_bias else None)


class _TracedParts(Parts):
    ops: "_Tracer"

    def matrix(self, *roles: str, operation: AnyOperation = linear) -> Any:
        if is_adaptable(roles, operation):
            self.ops.adaptable.append((self.layer, roles))
        ranges = [self.slices[role].ranges for role in roles]
        return MatrixShape(sum(len(outputs) for outputs, _ in ranges), len(ranges[0][1]))

    def matrix_and_bias(self, *roles: str) -> tuple[Any, Array]:
        shape = self.matrix(*roles)
        return shape, np.sin(np.arange(shape.outputs, dtype=np.float32)) / 2

    def experts(self, *roles: str, operation: AnyOperation) -> Any:
        return self.matrix(*roles, operation=operation)

    def by_head(self, read: Callable[[], Array]) -> Any:
        return MatrixShape(*read().shape[1:])


class _Tracer(Ops):
    def __init__(self, ops: Ops | None) -> None:
        super().__init__(frozenset(), ops.cache_format if ops else CacheFormat(1, 1, "float32"), Memory())
        self._ops = ops
        self.calls: list[Call] = []
        self.adaptable: list[MatrixName] = []

    def step_input(self, name: str, width: int) -> Callable[[], Any]:
        return lambda: Width(width)

    def given_rows(self, width: int) -> GivenRows:
        return GivenRows(None, self.step_input("", width))

    def all_reduce(self, x: Any) -> Any:
        return x

    def gather_columns(self, x: Any, widths: list[int]) -> Any:
        return Width(sum(widths))

    def storage(self, operation: AnyOperation) -> Any:
        return self._ops and self._ops.storage(operation)

    def load_vector(self, values: Array, operation: AnyOperation) -> Any:
        return self._ops and self._ops.storage(operation).floats(values)

    def load_table(self, key: Hashable, compute: Callable[[], Array], operation: AnyOperation) -> Any:
        return self._ops and self._ops.load_table(key, compute, operation)

    def load_cache(self, pages: Pages, operation: AnyOperation) -> Any:
        return self._ops and self._ops.load_cache(pages, operation)

    def _run_definition(self, operation: AnyOperation, arguments: tuple[Any, ...]) -> Any:
        if operation is mix_experts:  # Its kernels leave the activation to that operation.
            _, _, gate_up, _, _, activation, gated, _ = arguments
            self.calls.append(Call(activate, (Width(gate_up.outputs), activation, gated)))
        self.calls.append(Call(operation, arguments))
        widths = operation.widths(*arguments)
        return tuple(map(Width, widths)) if isinstance(widths, tuple) else Width(widths)
