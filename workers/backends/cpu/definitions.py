"""Running an operation's PyTorch definition as a stage of a recorded program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lockstep.workers.backends.cpu.buffers import Activations
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.ops.interface import AnyOperation


def record_definition(
    program: Program,
    operation: AnyOperation,
    arguments: tuple[Any, ...],
    take_rows: Callable[[int], Activations],
    call: Callable[..., Any],
) -> Activations | tuple[Activations, ...]:
    """Add a stage that gives the arguments to `call`, with rows as tensors, and keeps its results."""
    widths = operation.widths(*(each.width if isinstance(each, Activations) else each for each in arguments))
    results = tuple(map(take_rows, widths if isinstance(widths, tuple) else [widths]))
    # Holding the model's own objects would keep their memory from being reused.
    inputs, outputs = ([replace(x) if isinstance(x, Activations) else x for x in some] for some in (arguments, results))

    def stage() -> None:
        values = call(*(torch.from_numpy(x.in_use()) if isinstance(x, Activations) else x for x in inputs))
        for output, value in zip(outputs, values if isinstance(values, tuple) else [values], strict=True):
            output.in_use()[:] = value.numpy()

    program.add_python(stage)
    return results if isinstance(widths, tuple) else results[0]
