"""Matrix products and embedding look-ups on packed matrices."""

from workers.backends.cpu.kernels.sharing import share
from workers.backends.cpu.native.host import PANEL_COLUMNS, TILE_ROWS
from workers.backends.cpu.native.tiles import four_panel_tile, panel_tile, two_panel_tile
from workers.backends.cpu.native.vectors import Pointer, at, load_one

_BLOCK_VALUES = 64 * 1024
"""How much of the input is kept in the second-level cache while every panel passes over it."""


def matmul(
    thread: int,
    threads: int,
    rows: Pointer,
    x: Pointer,
    x_stride: int,
    panels: Pointer,
    panel_count: int,
    depth: int,
    value_bytes: int,
    bias: Pointer,
    following: Pointer,
    out: Pointer,
    out_stride: int,
) -> int:
    """out = x @ panels + bias. Threads share out the panels, and each prefetches one panel ahead.

    A few rows go through wide tiles first, which leave at most three panels.

    `following` locates the next matmul's matrix: its distance in bytes, its panels, and a panel's bytes.
    """
    first_panel, end_panel = share(thread, threads, panel_count)
    beyond = (following[0] + share(thread, threads, following[1])[0] * following[2]) // value_bytes
    tiles = (rows[0] + TILE_ROWS - 1) // TILE_ROWS
    blocks = min(tiles, (rows[0] * depth + _BLOCK_VALUES - 1) // _BLOCK_VALUES)
    panel_size = depth * PANEL_COLUMNS
    if rows[0] <= TILE_ROWS // 2:
        width = 4 if rows[0] <= TILE_ROWS // 4 else 2
        apart = (end_panel - first_panel) // width
        for panel in range(first_panel, first_panel + apart):
            first = at(panels, panel * panel_size)
            biases, sums = at(bias, panel * PANEL_COLUMNS), at(out, panel * PANEL_COLUMNS)
            if width == 4:
                four_panel_tile(rows[0], depth, x, x_stride, first, apart, biases, sums, out_stride)
            else:
                two_panel_tile(rows[0], depth, x, x_stride, first, apart, biases, sums, out_stride)
        first_panel += width * apart
    for block in range(blocks):
        first_tile, end_tile = share(block, blocks, tiles)
        passes = end_tile - first_tile
        ahead_step = (PANEL_COLUMNS * value_bytes + passes - 1) // passes
        for panel in range(first_panel, end_panel):
            ahead = (panel + 1) * panel_size
            if panel + 1 == end_panel:
                ahead = beyond if block + 1 == blocks else first_panel * panel_size
            for tile in range(first_tile, end_tile):
                row, end_row = share(tile, tiles, rows[0])
                panel_tile(
                    end_row - row,
                    depth,
                    at(x, row * x_stride),
                    x_stride,
                    at(panels, panel * panel_size),
                    at(bias, panel * PANEL_COLUMNS),
                    at(out, row * out_stride + panel * PANEL_COLUMNS),
                    out_stride,
                    at(panels, ahead + (tile - first_tile) * panel_size // passes),
                    ahead_step,
                )
    return 0


def embed(
    thread: int,
    threads: int,
    rows: Pointer,
    ids: Pointer,
    first_id: int,
    id_count: int,
    panels: Pointer,
    interleaved: int,
    width: int,
    accumulate: int,
    out: Pointer,
    out_stride: int,
) -> int:
    """Write, or add, the matrix's row for each id. An id outside this rank's range gives zeros."""
    half = PANEL_COLUMNS // 2
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        target = at(out, row * out_stride)
        if not accumulate:
            for index in range(width):
                target[index] = 0
        local = ids[row] - first_id
        if 0 <= local < id_count:
            column = local % PANEL_COLUMNS
            if interleaved:
                column = column % half * 2 + column // half
            source = at(panels, local // PANEL_COLUMNS * width * PANEL_COLUMNS + column)
            for index in range(width):
                target[index] += load_one(source, index * PANEL_COLUMNS)
    return 0
