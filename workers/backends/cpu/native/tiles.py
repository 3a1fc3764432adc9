"""Register tiles: a few rows times a narrow matrix, with every sum held in a register.

Each sum runs along the depth in order, so a row's result does not depend on the rows beside it.
While it multiplies, a tile that takes `ahead` prefetches `ahead_step` bytes of it for each step of depth.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workers.backends.cpu.native.host import PANEL_COLUMNS, TILE_ROWS
from workers.backends.cpu.native.vectors import (
    I32,
    I64,
    LANES,
    broadcast,
    call,
    constant,
    multiply_add,
    primitive,
    read,
    read_floats,
    write,
)

_HALF = PANEL_COLUMNS // 2
_INT = types.int64
_BYTES = ir.IntType(8).as_pointer()
_INTO_L2, _INTO_L1 = 2, 3
_JUST_AHEAD_BYTES = 512
_STREAMS = 4
"""One core draws about a tenth more from memory when it reads several places at once."""


def _emit_tiles(
    builder: Any,
    *,
    rows: Any,
    depth: Any,
    left: tuple[Any, Any],
    right: Callable[[Any], list[Any]],
    start: Callable[[int], list[Any]],
    out: tuple[Any, Any],
    column: Callable[[int], Any],
    most_rows: int = TILE_ROWS,
) -> None:
    """Emit `out = start + left @ right` once for each count of rows, and a switch between them.

    `right` gives the vectors of one step of depth, and `column` says where the sums of each go in a row of `out`.
    """

    def place(stride: Any, row: int, column: Any) -> Any:
        return builder.add(builder.mul(stride, I64(row)), column)

    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for count in range(1, most_rows + 1):
        case = builder.append_basic_block(f"tile.{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        sums = [[cgutils.alloca_once_value(builder, vector) for vector in start(row)] for row in range(count)]
        with cgutils.for_range(builder, depth) as loop:
            vectors = right(loop.index)
            for row in range(count):
                scalar = builder.load(builder.gep(left[0], [place(left[1], row, loop.index)]))
                spread = broadcast(builder, scalar, vectors[0].type.count)
                for total, vector in zip(sums[row], vectors, strict=True):
                    builder.store(multiply_add(builder, spread, vector, builder.load(total)), total)
        for row in range(count):
            for index, total in enumerate(sums[row]):
                write(builder, out[0], place(out[1], row, column(index)), builder.load(total))
        builder.branch(done)
    builder.position_at_end(done)


def _prefetch(builder: Any, pointer: Any, offset_bytes: Any, level: int) -> None:
    line = builder.gep(builder.bitcast(pointer, _BYTES), [offset_bytes])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(level), I32(1))


def _panel_row(builder: Any, panel: Any, index: Any) -> list[Any]:
    first = builder.mul(index, I64(PANEL_COLUMNS))
    if panel[1] != types.int16:
        return [read_floats(builder, panel, builder.add(first, I64(at)), _HALF) for at in (0, _HALF)]
    pairs = read(builder, panel[0], first, ir.VectorType(I32, _HALF))
    halves = builder.shl(pairs, constant(pairs.type, 16)), builder.and_(pairs, constant(pairs.type, -65536))
    return [builder.bitcast(half, ir.VectorType(ir.FloatType(), _HALF)) for half in halves]


@primitive(types.void, _INT, _INT, None, _INT, None, None, None, _INT, None, _INT)
def panel_tile(
    builder: Any,
    rows: Any,
    depth: Any,
    x: Any,
    x_stride: Any,
    panel: Any,
    bias: Any,
    out: Any,
    out_stride: Any,
    ahead: Any,
    ahead_step: Any,
) -> None:
    """out[rows, PANEL_COLUMNS] = bias + x[rows, depth] @ panel, laid out as `packing` describes."""

    def right(index: Any) -> list[Any]:
        stream, along = builder.urem(index, I64(_STREAMS)), builder.udiv(index, I64(_STREAMS))
        turn = builder.add(builder.mul(stream, builder.udiv(depth, I64(_STREAMS))), along)
        _prefetch(builder, ahead[0], builder.mul(turn, ahead_step), _INTO_L2)
        return _panel_row(builder, panel, index)

    _emit_tiles(
        builder,
        rows=rows,
        depth=depth,
        left=(x[0], x_stride),
        right=right,
        start=lambda _: [read_floats(builder, bias, I64(at), _HALF) for at in (0, _HALF)],
        out=(out[0], out_stride),
        column=lambda half: I64(half * _HALF),
    )


def _wide_tile(panels: int) -> Any:
    """Make a `panel_tile` for so many panels, `apart` panels from each other, and that many times fewer rows.

    So few rows wait only for memory, which a core draws fastest from several long streams, prefetching just ahead.
    """

    def emit(
        builder: Any, rows: Any, depth: Any, x: Any, x_stride: Any, first: Any, apart: Any, bias: Any, out: Any,
        out_stride: Any,
    ) -> None:  # fmt: skip
        def right(index: Any) -> list[Any]:
            vectors = []
            for panel in range(panels):
                row = builder.add(index, builder.mul(builder.mul(apart, depth), I64(panel)))
                address = builder.gep(first[0], [builder.mul(row, I64(PANEL_COLUMNS))])
                _prefetch(builder, address, I64(_JUST_AHEAD_BYTES), _INTO_L1)
                vectors += _panel_row(builder, first, row)
            return vectors

        def column(half: int) -> Any:
            return builder.add(builder.mul(apart, I64(half // 2 * PANEL_COLUMNS)), I64(half % 2 * _HALF))

        _emit_tiles(
            builder,
            rows=rows,
            depth=depth,
            left=(x[0], x_stride),
            right=right,
            start=lambda _: [read_floats(builder, bias, column(half), _HALF) for half in range(2 * panels)],
            out=(out[0], out_stride),
            column=column,
            most_rows=TILE_ROWS // panels,
        )

    return primitive(types.void, _INT, _INT, None, _INT, None, _INT, None, None, _INT)(emit)


two_panel_tile, four_panel_tile = _wide_tile(2), _wide_tile(4)


@primitive(types.void, _INT, _INT, None, _INT, None, _INT, None, _INT, types.boolean, None, _INT)
def cache_tile(
    builder: Any,
    rows: Any,
    depth: Any,
    x: Any,
    x_stride: Any,
    cache: Any,
    cache_stride: Any,
    out: Any,
    out_stride: Any,
    accumulate: Any,
    ahead: Any,
    ahead_step: Any,
) -> None:
    """out[rows, LANES] = x[rows, depth] @ cache[depth, LANES], plus what was there if `accumulate`."""

    def start(row: int) -> list[Any]:
        before = read_floats(builder, out, builder.mul(out_stride, I64(row)), LANES)
        return [builder.select(accumulate, before, constant(before.type, 0))]

    def right(index: Any) -> list[Any]:
        _prefetch(builder, ahead[0], builder.mul(index, ahead_step), _INTO_L2)
        return [read_floats(builder, cache, builder.mul(index, cache_stride), LANES)]

    _emit_tiles(
        builder,
        rows=rows,
        depth=depth,
        left=(x[0], x_stride),
        right=right,
        start=start,
        out=(out[0], out_stride),
        column=lambda _: I64(0),
    )
