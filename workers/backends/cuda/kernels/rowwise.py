"""The kernels that treat each row alone: residual and norm, activation, and the cap on logits."""

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import ceil_div, jit, power_of_two
from lockstep.workers.ops.elementwise import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation

_COLUMNS_AT_ONCE = 1024
_LIMIT, _SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, and that sum. A `centred` norm is a layer norm; if not, it is RMS."""
    normed, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    padded = power_of_two(x.shape[1])
    _add_norm[(len(x),)](
        *(x, residual, weight, bias, normed, total, eps),
        CENTRED=centred,
        WIDTH=x.shape[1],
        PADDED=padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return normed, total


@jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    y = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        rounded = (y + tl.load(residual + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        y = rounded.to(tl.float32)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(normed + at, y, inside)


def activate(x: Tensor, activation: Activation, gated: bool, wanted: Tensor | None = None) -> Tensor:
    """Apply the activation to `x`, or if `gated` to its first half, and multiply that by the second.

    A row whose entry in `wanted` is negative is neither read nor written.
    """
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((len(x), width))
    _activate[len(x), ceil_div(width, _COLUMNS_AT_ONCE)](
        x, out, wanted, ACTIVATION=activation, GATED=gated, WIDTH=width, COLUMNS=_COLUMNS_AT_ONCE
    )
    return out


@jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    wanted: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if wanted is not None:  # noqa: SIM102 (the outer test is settled as it compiles)
        if tl.load(wanted + row) < 0:
            return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        y = tl.where(gate < 0, 0.0, gate)  # The maximum would turn NaN into 0.
    elif ACTIVATION == "relu2":
        y = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION == "clamped_swiglu":
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        y = gate / (1.0 + tl.exp(-_SLOPE * gate))
    elif ACTIVATION == "gelu":
        y = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        y = gate / (1.0 + tl.exp(-1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)))
    else:
        tl.static_assert(ACTIVATION == "silu")
        y = gate / (1.0 + tl.exp(-gate))
    if GATED:
        up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        if ACTIVATION == "clamped_swiglu":
            up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1.0
        y *= up
    tl.store(out + row * WIDTH + columns, y, inside)


def apply_gates(x: Tensor, gates: Tensor, activation: str) -> Tensor:
    """Multiply `x` in place."""
    _apply_gates[len(x), ceil_div(x.shape[1], _COLUMNS_AT_ONCE)](
        x, gates, SILU=activation == "silu", WIDTH=x.shape[1], GATES=gates.shape[1], COLUMNS=_COLUMNS_AT_ONCE
    )
    return x


@jit
def _apply_gates(
    x: tl.tensor, gates: tl.tensor, SILU: tl.constexpr, WIDTH: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = x + row * WIDTH + columns, columns < WIDTH
    gate = tl.load(gates + row * GATES + (columns if GATES > 1 else columns * 0), inside, 0.0).to(tl.float32)
    y = tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, (y * gate if SILU else y) / (1.0 + tl.exp(-gate)), inside)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Replace `x` by `cap * tanh(x / cap)`."""
    _soft_cap[len(x), ceil_div(x.shape[1], _COLUMNS_AT_ONCE)](x, CAP=cap, WIDTH=x.shape[1], COLUMNS=_COLUMNS_AT_ONCE)
    return x


@jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    y = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(at, CAP - 2.0 * CAP / (1.0 + tl.exp(y * (2.0 / CAP))), columns < WIDTH)
