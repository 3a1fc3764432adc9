"""The kernels that treat each row alone: embedding, residual and norm, and activation."""

import torch
import triton.language as tl
from torch import Tensor

from workers.backends.cuda.kernels.jit import ceil_div, jit, power_of_two
from workers.backends.cuda.kernels.records import read_token
from workers.models.spec import Activation

_COLUMNS_AT_ONCE = 1024


def embed(tokens: Tensor, ids: Tensor, table: Tensor, held: range, learned: Tensor | None, at: range) -> Tensor:
    """Look up each `TOKEN`'s id in `ids` [slots, positions], and that in `table`, which has the ids `held`.

    `learned` has the positions `at`. Padding gives NaN, which an all-reduce carries to every rank.
    """
    width = table.shape[1]
    out = table.new_empty((len(tokens), width))
    _embed[len(tokens), ceil_div(width, _COLUMNS_AT_ONCE)](
        *(tokens, ids, ids.stride(0), table, held.start, len(held), learned, at.start, len(at), out),
        WIDTH=width,
        COLUMNS=_COLUMNS_AT_ONCE,
    )
    return out


@jit
def _embed(
    tokens: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    table: tl.tensor,
    first_id: tl.tensor,
    id_count: tl.tensor,
    learned: tl.tensor,
    first_position: tl.tensor,
    position_count: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, slot, position = read_token(tokens, row)
    x = _look_up(table, tl.load(ids + slot * ids_stride + position) - first_id, id_count, columns, WIDTH)
    if learned is not None:
        x += _look_up(learned, position - first_position, position_count, columns, WIDTH)
    tl.store(out + row * WIDTH + columns, tl.where(live, x, float("nan")), columns < WIDTH)


@jit
def _look_up(
    table: tl.tensor, index: tl.tensor, count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    held = columns < tl.where((index >= 0) & (index < count), WIDTH, 0)
    return tl.load(table + index.to(tl.int64) * WIDTH + columns, held, 0.0).to(tl.float32)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, and that sum. A `centred` norm is a layer norm; if not, it is RMS."""
    normed, total = torch.empty_like(x), torch.empty_like(x)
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
    y = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    rounded = y.to(total.dtype.element_ty)
    tl.store(total + at, rounded, inside)
    y = rounded.to(tl.float32)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(normed + at, y, inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Apply the activation to `x`, or if `gated` to its first half, and multiply that by the second."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((len(x), width))
    _activate[len(x), ceil_div(width, _COLUMNS_AT_ONCE)](
        x, out, GELU=activation == "gelu_tanh", GATED=gated, WIDTH=width, COLUMNS=_COLUMNS_AT_ONCE
    )
    return out


@jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    # (1 + tanh(z)) / 2 is the sigmoid of 2z, so both activations are the gate times a sigmoid.
    slope = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    y = gate / (1.0 + tl.exp(-slope))
    if GATED:
        y *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)
