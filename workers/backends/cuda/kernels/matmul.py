"""The matmul of `--deterministic`. cuBLAS chooses its order of sums by the number of rows; this has one."""

import triton.language as tl
from torch import Tensor

from workers.backends.cuda.kernels.jit import ceil_div, dot, jit_varying, run_time_range

_ROWS, _COLUMNS, _DEPTH_BYTES = 64, 128, 128
_ROW_TILES_TOGETHER = 16
"""Tiles that start one after another, and so find the same weights in the L2 cache."""


def invariant_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`, of which each row has the same bits in any batch."""
    outputs, inputs = weight.shape
    out = x.new_empty((len(x), outputs))
    row_tiles = ceil_div(len(x), _ROWS)
    together = min(row_tiles, _ROW_TILES_TOGETHER)
    _linear[together, ceil_div(outputs, _COLUMNS), ceil_div(row_tiles, together)](
        *(x, weight, bias, out, len(x), outputs, inputs),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH_BYTES // x.itemsize,
        num_stages=4,
    )
    return out


@jit_varying("row_count")
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first_row >= row_count:
        return
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in run_time_range(0, inputs, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        left = tl.load(x + rows * inputs + depth[None, :], (rows < row_count) & (depth[None, :] < inputs), 0.0)
        right = tl.load(
            weight + columns * inputs + depth[:, None], (columns < outputs) & (depth[:, None] < inputs), 0.0
        )
        total = dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)
    tl.store(out + rows * outputs + columns, total, (rows < row_count) & (columns < outputs))
