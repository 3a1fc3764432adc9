"""What an operation is: a definition, and what a back end must know to run that in place of a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, TypeVarTuple

from lockstep.workers.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any

Rows = Tensor
"""[tokens, width]. Outside a definition they may be a back end's stand-in, which only operations can read."""

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")
Widths = Callable[..., int | tuple[int, ...]]
"""Takes an operation's arguments, with a width in place of all rows, and returns the width of each result."""


class StepState(NamedTuple):
    batch: Batch
    tokens: Tensor
    """[slots, positions]."""
    tables: Tensor
    """[cache groups, slots, blocks]."""
    first_rotation_rows: Tensor | None
    """[slots], or None if all are 0. See `workers.layers.rope`."""


@dataclass(frozen=True, eq=False)
class Operation(Generic[Result, *Arguments]):
    """Its arguments are rows, which come first, plain values, and what `Ops` has loaded for this operation."""

    name: str
    definition: Callable[..., Result]
    widths: Widths
    capturable: bool
    """Whether a CUDA graph can hold the definition: it reads no value on the host."""
    reads_step: bool = False
    mixes_tokens: bool = False
    """Whether a row's result depends on earlier rows. A token mixer calls exactly one such operation."""


def _as_wide_as_the_first(x: int, *_: object) -> int:
    return x


def operation(
    widths: Widths = _as_wide_as_the_first, *, capturable: bool = True
) -> Callable[[Callable[[*Arguments], Result]], Operation[Result, *Arguments]]:
    """Declare an operation that treats each row by itself. It must leave its arguments as they are."""
    return lambda definition: Operation(definition.__name__, definition, widths, capturable)


def step_operation(
    widths: Widths, *, mixes_tokens: bool = False
) -> Callable[[Callable[[StepState, *Arguments], Result]], Operation[Result, *Arguments]]:
    """Declare an operation whose definition is given the current step ahead of its arguments."""
    return lambda definition: Operation(
        definition.__name__, definition, widths, capturable=False, reads_step=True, mixes_tokens=mixes_tokens
    )
