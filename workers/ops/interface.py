"""What a model is written against. A back end supplies kernels for some operations, and runs the rest as defined."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any, NamedTuple, Protocol, cast

from lockstep.workers.memory.interface import Memory
from lockstep.workers.ops.cache import Cache, CacheFormat, Pages
from lockstep.workers.ops.images import ImageRows
from lockstep.workers.ops.linear import linear
from lockstep.workers.ops.lora import Adapted, LoraPair, LoraShape, LoraSlots, MatrixName, add_lora
from lockstep.workers.ops.operation import Arguments, Operation, Result, Rows
from lockstep.workers.weights import Array, Weight

AnyOperation = Operation[Any, *tuple[Any, ...]]


class Storage(Protocol):
    """Puts things on a device in one form: that of a back end's kernels, or that of the definitions."""

    def matrix(self, weight: Weight) -> Any: ...

    def experts(self, weights: Iterable[Weight], count: int) -> Any:
        """Take each expert's matrix in turn. They have no biases, and are read only as they are asked for."""

    def floats(self, values: Array) -> Any:
        """Hold an array of any shape in float32."""

    def cache(self, pages: Pages, cache_format: CacheFormat) -> Cache: ...

    def lora(self, shape: LoraShape) -> LoraSlots: ...


class GivenRows(NamedTuple):
    """Memory that is filled on the device before each pass, at an address that a program or a graph can keep."""

    values: Any
    """[most tokens, width]."""
    read: Callable[[], Rows]
    """Gives the current batch's rows to the model, which may overwrite them."""


class Ops(ABC):
    """A subclass has a method for each of its `kernels`, with the operation's name and arguments.

    A kernel whose result is as wide as its first argument may overwrite that, unless it multiplies by a matrix.
    """

    image_rows: ImageRows | None = None

    def __init__(self, kernels: Set[str], cache_format: CacheFormat, memory: Memory) -> None:
        self._kernels, self.cache_format, self._memory = kernels, cache_format, memory
        self._shared: dict[Hashable, Any] = {}
        self.caches: dict[Pages, Cache] = {}
        self._loras: dict[MatrixName, LoraSlots] = {}
        self.weight_bytes = 0

    def has_kernel(self, operation: AnyOperation) -> bool:
        return operation.name in self._kernels

    def run(self, operation: Operation[Result, *Arguments], *arguments: *Arguments) -> Result:
        result: Result
        if operation.name == "linear" and Adapted in map(type, arguments):
            result = cast(Result, self._adapted_linear(*cast(tuple[Rows, Adapted], arguments)))
        elif self.has_kernel(operation):
            result = getattr(self, operation.name)(*arguments)
        else:
            result = self._run_definition(operation, arguments)
        return result

    def place_images(self, x: Rows, depth: int) -> None:
        if self.image_rows is not None:
            self.image_rows.place(x, depth)

    @abstractmethod
    def all_reduce(self, x: Rows) -> Rows:
        """Return the sum of every rank's `x`."""

    @abstractmethod
    def gather_columns(self, x: Rows, widths: list[int]) -> Rows:
        """Put every rank's `x` side by side, given each one's width."""

    @abstractmethod
    def step_input(self, name: str, width: int) -> Callable[[], Rows]:
        """Ask for one of `Batch.inputs` while loading. The call gives the current batch's, to be left as it is."""

    @abstractmethod
    def given_rows(self, width: int) -> GivenRows:
        """Ask for them while loading."""

    def load_lora(self, name: MatrixName, shape: LoraShape) -> LoraSlots:
        self._loras[name] = self._count(self.storage(add_lora).lora(shape))
        return self._loras[name]

    def write_adapter(self, slot: int, pairs: Iterable[tuple[MatrixName, LoraPair]]) -> None:
        for name, pair in pairs:
            self._loras[name].write(slot, pair)

    def keep(self, load: Callable[[], Result]) -> Result:
        """Read or load some weights, unless they are inherited. See `Memory.keep`."""
        held, self.weight_bytes = self._memory.keep(lambda: (load(), self.weight_bytes))
        return held

    def load_matrix(self, weight: Weight, operation: AnyOperation) -> Any:
        """Like the other loaders, return what only `operation` can read."""
        return self._count(self.storage(operation).matrix(weight))

    def load_experts(self, weights: Iterable[Weight], count: int, operation: AnyOperation) -> Any:
        return self._count(self.storage(operation).experts(weights, count))

    def load_vector(self, values: Array, operation: AnyOperation) -> Any:
        return self._count(self.storage(operation).floats(values))

    def load_table(self, key: Hashable, compute: Callable[[], Array], operation: AnyOperation) -> Any:
        """Hold constants that are no weights, once for all layers that ask with an equal `key`."""
        if key not in self._shared:
            self._shared[key] = self.storage(operation).floats(compute())
        return self._shared[key]

    def load_cache(self, pages: Pages, operation: AnyOperation) -> Cache:
        """Return the cache of all layers that have such `pages`."""
        if pages not in self.caches:
            self.caches[pages] = self.storage(operation).cache(pages, self.cache_format)
        return self.caches[pages]

    def allocate_caches(self, num_blocks: int) -> None:
        """A cache that has this size already keeps its memory."""
        for cache in self.caches.values():
            cache.allocate(num_blocks, self._memory)

    @abstractmethod
    def storage(self, operation: AnyOperation) -> Storage: ...

    @abstractmethod
    def _run_definition(self, operation: AnyOperation, arguments: tuple[Any, ...]) -> Any: ...

    def _adapted_linear(self, x: Rows, adapted: Adapted) -> Rows:
        return self.run(add_lora, self.run(linear, x, adapted.matrix), x, adapted.choices(), adapted.lora)

    def _count(self, held: Any) -> Any:
        self.weight_bytes += held.nbytes
        return held
