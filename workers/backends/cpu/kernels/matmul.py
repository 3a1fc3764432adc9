"""Matrix products and embedding look-ups on packed matrices.

A product may be of several matrices, one for each expert: each has a row of `layouts` (see `native.formats`), and
takes the rows up to its entry in `ends`. A plain matrix is a lone expert. `panels` only gives their format.
"""

from lockstep.workers.backends.cpu.kernels.amx_matmul import multiply_block
from lockstep.workers.backends.cpu.kernels.fixed_point import ONE, choose_scale, limits
from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.formats import (
    ADDRESS,
    END_LINE,
    FIRST_INPUT,
    FIRST_LINE,
    INPUTS,
    LAYOUT_WORDS,
    LINES,
    PANEL_BYTES,
    PANELS,
    ROW_LARGEST,
    ROW_NORM,
    SEGMENT_WORDS,
    SEGMENTS,
)
from lockstep.workers.backends.cpu.native.host import FOLDS_PRODUCTS, HAS_AMX, PANEL_COLUMNS, READS_ABREAST, TILE_ROWS
from lockstep.workers.backends.cpu.native.pairs import row_correction
from lockstep.workers.backends.cpu.native.tiles import (
    PANELS_ABREAST,
    add_column,
    panel_tile,
    panels_abreast,
    pointer_to,
    prefetch,
    store_staged,
)
from lockstep.workers.backends.cpu.native.vectors import LANES, Pointer, at, keep_first, load, splat

_JUST_AHEAD_BYTES = 512 if READS_ABREAST else 6144
_MOST_UNFOLDED_ROWS = 3 * TILE_ROWS
"""So few wait for memory, and need the loads that folding would take to prefetch with."""
LEAST_AMX_ROWS = 15
"""Splitting the weights into bytes costs as much as so many rows do without AMX."""
_ROW_LIMITS = limits(ROW_NORM, ROW_LARGEST)


def stage(
    thread: int,
    threads: int,
    ends: Pointer,
    experts: int,
    layouts: Pointer,
    layout_words: int,
    sources: Pointer,
    x: Pointer,
    x_stride: int,
    orders: Pointer,
    order_length: int,
    scratch: Pointer,
    per_word: int,
    fixed: int,
    staged: Pointer,
    staged_stride: int,
    scales: Pointer,
    scales_stride: int,
) -> int:
    """Copy the rows `sources` of `x` as `matmul` reads them: in the matrix's order, and each segment padded.

    In `fixed` point each segment has a scale of its own, so that an outlier costs precision nowhere else.
    `scales` is as `panel_tile` takes it.
    """
    first_row, end_row = share(thread, threads, ends[experts - 1])
    expert, folds = 0, FOLDS_PRODUCTS and per_word == 2 and ends[experts - 1] > _MOST_UNFOLDED_ROWS
    for row in range(first_row, end_row):
        expert = _expert_of(row, ends, expert, experts)
        layout, whole = at(layouts, expert * layout_words), at(x, sources[row] * x_stride)
        if order_length:
            for index in range(order_length):
                scratch[thread * x_stride + index] = whole[orders[expert * order_length + index]]
            whole = at(scratch, thread * x_stride)
        for index in range(layout[SEGMENTS]):
            segment = at(layout, LAYOUT_WORDS + index * SEGMENT_WORDS)
            source, factor = at(whole, segment[FIRST_INPUT]), splat(1)
            last = (segment[INPUTS] - 1) & -LANES
            tail = keep_first(load(source, last), segment[INPUTS] - last, 0)
            if fixed:
                scale = choose_scale(source, segment[INPUTS], _ROW_LIMITS)
                scales[2 * index * scales_stride + row], factor = scale, splat(ONE / scale)
            target = at(staged, row * staged_stride + segment[FIRST_LINE] * per_word)
            for offset in range(0, last, LANES):
                store_staged(target, offset, load(source, offset) * factor)
            store_staged(target, last, tail * factor)
            if folds:
                lines = segment[END_LINE] - segment[FIRST_LINE]
                scales[(2 * index + 1) * scales_stride + row] = row_correction(target, lines)
    return 0


def matmul(
    thread: int,
    threads: int,
    ends: Pointer,
    experts: int,
    layouts: Pointer,
    layout_words: int,
    panels: Pointer,
    following: Pointer,
    block_rows: int,
    most_tile_rows: int,
    x: Pointer,
    x_stride: int,
    scales: Pointer,
    scales_stride: int,
    per_word: int,
    amx_scratch: Pointer,
    amx_words: int,
    out_stride: int,
    out: Pointer,
    apart: int,
    rounds: Pointer,
) -> int:
    """out = x @ matrix + bias, for staged rows. While `rounds` is even, `out` is `apart` values further on.

    Threads share out the panels. All of a thread's pass over `block_rows` rows, which stay in the second-level
    cache, and each tile prefetches its part of the next panel. A lone tile waits only for memory, which comes
    fastest when it prefetches just ahead, or on some chips takes several panels abreast. After the last panel comes the
    matrix whose layout is `following`.
    Each thread has `amx_words` of scratch, and with none AMX is not used.
    """
    row, total, out = 0, ends[experts - 1], at(out, (rounds[0] + 1) % 2 * apart)
    expert = _expert_of(row, ends, 0, experts)
    while row < total:
        layout = at(layouts, expert * layout_words)
        rows = _first_block(ends[expert] - row, block_rows, most_tile_rows)
        expert = _expert_of(row + rows, ends, expert, experts)
        after = following if row + rows == total else at(layouts, expert * layout_words)
        tiles = (rows + most_tile_rows - 1) // most_tile_rows
        tile_rows, longer_tiles = rows // tiles, rows % tiles
        ahead_bytes = layout[PANEL_BYTES] // tiles
        ahead_step = ahead_bytes // max(1, layout[LINES]) + 1
        first_panel, end_panel = share(thread, threads, layout[PANELS])
        beyond = after[ADDRESS] + share(thread, threads, after[PANELS])[0] * after[PANEL_BYTES]
        if HAS_AMX and amx_words and rows >= LEAST_AMX_ROWS:
            multiply_block(
                rows, at(x, row * x_stride), x_stride, at(scales, row), scales_stride,
                panels, layout, per_word, first_panel, end_panel, beyond,
                at(out, row * out_stride), out_stride, at(amx_scratch, thread * amx_words),
            )  # fmt: skip
            row += rows
            continue
        if READS_ABREAST and rows < len(PANELS_ABREAST) and per_word <= 4:  # 4-bit values wait for unpacking.
            each = (end_panel - first_panel) // PANELS_ABREAST[rows]
            for panel in range(first_panel, first_panel + each):
                panels_abreast(
                    rows, at(x, row * x_stride), x_stride, at(scales, row), scales_stride,
                    pointer_to(panels, layout[ADDRESS] + panel * layout[PANEL_BYTES]), layout,
                    at(out, row * out_stride + panel * PANEL_COLUMNS), out_stride, each,
                )  # fmt: skip
            first_panel += each * PANELS_ABREAST[rows]
        for panel in range(first_panel, end_panel):
            here = layout[ADDRESS] + panel * layout[PANEL_BYTES]
            ahead = here + layout[PANEL_BYTES] if panel + 1 < end_panel else beyond
            if tiles == 1:
                ahead = here + _JUST_AHEAD_BYTES
            for tile in range(tiles):
                first = row + tile * tile_rows + min(tile, longer_tiles)
                panel_tile(
                    tile_rows + (tile < longer_tiles),
                    at(x, first * x_stride),
                    x_stride,
                    at(scales, first),
                    scales_stride,
                    pointer_to(panels, here),
                    layout,
                    at(out, first * out_stride + panel * PANEL_COLUMNS),
                    out_stride,
                    pointer_to(panels, ahead + tile * ahead_bytes),
                    ahead_step,
                    rows > _MOST_UNFOLDED_ROWS,
                )
        if tiles == 1:
            prefetch(beyond, _JUST_AHEAD_BYTES)
        row += rows
    return 0


@subroutine
def _expert_of(row: int, ends: Pointer, expert: int, experts: int) -> int:
    while expert + 1 < experts and ends[expert] <= row:
        expert += 1
    return expert


@subroutine
def _first_block(rows: int, most: int, tile_rows: int) -> int:
    """Return the first of the fewest even blocks of at most `most` rows, in whole tiles unless it is the last."""
    tiles = (rows + tile_rows - 1) // tile_rows
    return min(rows, tiles // min(tiles, (rows + most - 1) // most) * tile_rows)


def embed(
    thread: int,
    threads: int,
    rows: Pointer,
    ids: Pointer,
    first_id: int,
    id_count: int,
    panels: Pointer,
    layout: Pointer,
    accumulate: int,
    out: Pointer,
    out_stride: int,
) -> int:
    """Write, or add, the matrix's row for each id. An id outside this rank's range gives zeros."""
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        target = at(out, row * out_stride)
        if not accumulate:
            for index in range(out_stride):
                target[index] = 0
        local = ids[row] - first_id
        if 0 <= local < id_count:
            panel = pointer_to(panels, layout[ADDRESS] + local // PANEL_COLUMNS * layout[PANEL_BYTES])
            add_column(panel, layout, local % PANEL_COLUMNS, target)
    return 0
