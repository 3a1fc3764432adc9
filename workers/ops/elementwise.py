"""Operations on each value by itself."""

from typing import Literal

from lockstep.workers.ops.operation import Rows, operation

Activation = Literal["silu", "gelu_tanh", "gelu", "relu"]


@operation()
def add(x: Rows, y: Rows) -> Rows:
    return x + y


@operation()
def scale(x: Rows, factor: float) -> Rows:
    return x * factor


@operation()
def soft_cap(x: Rows, cap: float) -> Rows:
    return (cap * (x.float() / cap).tanh()).to(x.dtype)


@operation(widths=lambda x, activation, gated: x // 2 if gated else x)
def activate(x: Rows, activation: Activation, gated: bool) -> Rows:
    """If `gated`, activate the first half of each row and multiply it by the second."""
    from torch.nn import functional

    gate, up = x.chunk(2, dim=1) if gated else (x, 1)
    if activation == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    activated: Rows = getattr(functional, activation)(gate)
    return activated * up
