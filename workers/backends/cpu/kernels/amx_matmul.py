"""A block of rows times some panels, on AMX. See `native.amx`."""

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.native.amx import (
    CHUNK_WORDS,
    SUM_TILES,
    TILE_SIDE,
    TILE_WORDS,
    add_sums,
    configure_tiles,
    multiply_chunks,
    release_tiles,
    split_columns,
    split_row,
)
from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.formats import (
    ADDRESS,
    END_LINE,
    FIRST_LINE,
    GROUP,
    LAYOUT_WORDS,
    LINES,
    LONGEST_SEGMENT,
    PANEL_BYTES,
    SEGMENT_WORDS,
    SEGMENTS,
)
from lockstep.workers.backends.cpu.native.host import PANEL_COLUMNS
from lockstep.workers.backends.cpu.native.tiles import pointer_to
from lockstep.workers.backends.cpu.native.vectors import Pointer, at

_CHUNK = 2 * TILE_WORDS
_COLUMNS_WORDS = -(-LONGEST_SEGMENT // (2 * CHUNK_WORDS)) * _CHUNK
_SUMS_WORDS = SUM_TILES * TILE_WORDS
_CACHE_LINE = 64


def scratch_words(rows: int, layouts: NDArray[np.int64], per_word: int) -> int:
    """Count what one thread needs for a block of `rows`. Each segment may end in a chunk that is not full."""
    chunks = int((layouts[:, LINES] * per_word // (2 * CHUNK_WORDS) + layouts[:, SEGMENTS]).max())
    return 2 * _SUMS_WORDS + 2 * _COLUMNS_WORDS + -(-rows // TILE_SIDE) * chunks * _CHUNK


@subroutine
def multiply_block(
    rows: int,
    x: Pointer,
    x_stride: int,
    scales: Pointer,
    scales_stride: int,
    panels: Pointer,
    layout: Pointer,
    per_word: int,
    first_panel: int,
    end_panel: int,
    beyond: int,
    out: Pointer,
    out_stride: int,
    scratch: Pointer,
) -> None:
    """A segment of a panel stays in the first-level cache while all rows pass, and the next panel is prefetched."""
    columns, split_x = at(scratch, 2 * _SUMS_WORDS), at(scratch, 2 * _SUMS_WORDS + 2 * _COLUMNS_WORDS)
    tiles, all_chunks = (rows + TILE_SIDE - 1) // TILE_SIDE, 0
    for index in range(layout[SEGMENTS]):
        segment = at(layout, LAYOUT_WORDS + index * SEGMENT_WORDS)
        words, chunks = _measure(segment, per_word)
        for row in range(rows):
            place = (all_chunks * tiles + row // TILE_SIDE * chunks) * _CHUNK + row % TILE_SIDE * TILE_SIDE
            split_row(at(x, row * x_stride + segment[FIRST_LINE] * per_word), words, at(split_x, place))
        all_chunks += chunks
    ahead_lines = layout[PANEL_BYTES] // (_CACHE_LINE * 2 * (tiles + 1) * all_chunks) + 1
    configure_tiles()
    for panel in range(first_panel, end_panel):
        here = layout[ADDRESS] + panel * layout[PANEL_BYTES]
        ahead, weights = here + layout[PANEL_BYTES] if panel + 1 < end_panel else beyond, pointer_to(panels, here)
        some_x = split_x
        for index in range(layout[SEGMENTS]):
            segment = at(layout, LAYOUT_WORDS + index * SEGMENT_WORDS)
            chunks = _measure(segment, per_word)[1]
            for half in range(2):
                split_columns(
                    weights, layout, segment, half * TILE_SIDE, at(columns, half * _COLUMNS_WORDS), ahead, ahead_lines
                )
                ahead += chunks * ahead_lines * _CACHE_LINE
            for row in range(0, rows, TILE_SIDE):
                for half in range(2):
                    sums = at(scratch, half * _SUMS_WORDS)
                    multiply_chunks(some_x, at(columns, half * _COLUMNS_WORDS), chunks, sums, ahead, ahead_lines)
                    ahead += chunks * ahead_lines * _CACHE_LINE
                for half in range(2):
                    add_sums(
                        at(scratch, half * _SUMS_WORDS),
                        min(TILE_SIDE, rows - row),
                        at(scales, 2 * index * scales_stride + row),
                        weights,
                        layout,
                        segment[GROUP],
                        half * TILE_SIDE,
                        index == 0,
                        at(out, row * out_stride + panel * PANEL_COLUMNS + half * TILE_SIDE),
                        out_stride,
                    )
                some_x = at(some_x, chunks * _CHUNK)
    release_tiles()


@subroutine
def _measure(segment: Pointer, per_word: int) -> tuple[int, int]:
    """Count a segment's pairs of inputs, and its chunks."""
    words = (segment[END_LINE] - segment[FIRST_LINE]) * per_word // 2
    return words, (words + CHUNK_WORDS - 1) // CHUNK_WORDS
