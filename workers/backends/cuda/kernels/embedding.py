"""Looking up tokens and learned positions, in plain weights or in 8-bit ones."""

import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import ceil_div, jit
from lockstep.workers.backends.cuda.kernels.quantized import PackedMatrix
from lockstep.workers.backends.cuda.kernels.records import read_token

_COLUMNS_AT_ONCE = 1024


def embed(
    tokens: Tensor,
    ids: Tensor,
    table: Tensor | PackedMatrix,
    held: range,
    scale: float,
    learned: Tensor | None,
    at: range,
    out: Tensor,
) -> None:
    """Look up each `TOKEN`'s id in `ids` [slots, positions], and that in `table`, which has the ids `held`.

    `learned` has the positions `at`. Padding gives NaN, which an all-reduce carries to every rank.
    """
    if isinstance(table, PackedMatrix):
        assert table.kind == "int8" and table.zeros is None and table.scales.shape[1] == 1
        values, row_scales, strip = table.qweight, table.scales, table.qweight.shape[3]
    else:
        values, row_scales, strip = table, None, 0
    _embed[len(tokens), ceil_div(out.shape[1], _COLUMNS_AT_ONCE)](
        *(tokens, ids, ids.stride(0), values, row_scales, held.start, len(held), learned, at.start, len(at), out),
        SCALE=scale,
        STRIP=strip,
        WIDTH=out.shape[1],
        COLUMNS=_COLUMNS_AT_ONCE,
    )


@jit
def _embed(
    tokens: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    table: tl.tensor,
    row_scales: tl.tensor,
    first_id: tl.tensor,
    id_count: tl.tensor,
    learned: tl.tensor,
    first_position: tl.tensor,
    position_count: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    STRIP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, slot, position = read_token(tokens, row)
    index = tl.where(live, tl.load(ids + slot * ids_stride + position) - first_id, -1)
    if row_scales is None:
        x = _look_up(table, index, id_count, columns, WIDTH)
    else:
        mine = (index >= 0) & (index < id_count)
        value_at = ((columns // STRIP).to(tl.int64) * id_count + index) * STRIP + columns % STRIP
        qweight = tl.load(table + value_at, columns < tl.where(mine, WIDTH, 0), 0)
        x = (qweight.to(tl.float32) - 128.0) * tl.load(row_scales + index, mine, 0.0)
    x *= SCALE
    if learned is not None:
        x += _look_up(learned, position - first_position, position_count, columns, WIDTH)
    tl.store(out + row * WIDTH + columns, tl.where(live, x, float("nan")), columns < WIDTH)


@jit
def _look_up(
    table: tl.tensor, index: tl.tensor, count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    held = columns < tl.where((index >= 0) & (index < count), WIDTH, 0)
    return tl.load(table + index.to(tl.int64) * WIDTH + columns, held, 0.0).to(tl.float32)
