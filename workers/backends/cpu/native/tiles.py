"""Register tiles: a few rows times a narrow matrix, with every sum held in a register.

Each sum runs along the depth in order, so a row's result does not depend on the rows beside it.
While it multiplies, a tile prefetches `ahead_step` bytes of `ahead` for each step of depth.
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

_INT = types.int64
_BYTES = ir.IntType(8).as_pointer()
_INTO_L2 = 2
_PANEL_STREAMS = 4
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
    ahead: tuple[Any, Any],
    streams: int = 1,
) -> None:
    """Emit `out = start + left @ right` once for each count of rows, and a switch between them."""

    def place(stride: Any, row: int, column: Any) -> Any:
        return builder.add(builder.mul(stride, I64(row)), column)

    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for count in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block(f"tile.{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        sums = [[cgutils.alloca_once_value(builder, vector) for vector in start(row)] for row in range(count)]
        with cgutils.for_range(builder, depth) as loop:
            stream, along = builder.urem(loop.index, I64(streams)), builder.udiv(loop.index, I64(streams))
            turn = builder.add(builder.mul(stream, builder.udiv(depth, I64(streams))), along)
            line = builder.gep(builder.bitcast(ahead[0], _BYTES), [builder.mul(turn, ahead[1])])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(_INTO_L2), I32(1))
            vectors = right(loop.index)
            for row in range(count):
                scalar = builder.load(builder.gep(left[0], [place(left[1], row, loop.index)]))
                spread = broadcast(builder, scalar, vectors[0].type.count)
                for total, vector in zip(sums[row], vectors, strict=True):
                    builder.store(multiply_add(builder, spread, vector, builder.load(total)), total)
        for row in range(count):
            for index, total in enumerate(sums[row]):
                vector = builder.load(total)
                write(builder, out[0], place(out[1], row, I64(index * vector.type.count)), vector)
        builder.branch(done)
    builder.position_at_end(done)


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
    lanes = PANEL_COLUMNS // 2

    def panel_row(index: Any) -> list[Any]:
        first = builder.mul(index, I64(PANEL_COLUMNS))
        if panel[1] != types.int16:
            return [read_floats(builder, panel, builder.add(first, I64(at)), lanes) for at in (0, lanes)]
        pairs = read(builder, panel[0], first, ir.VectorType(I32, lanes))
        halves = (
            builder.shl(pairs, constant(pairs.type, 16)),
            builder.and_(pairs, constant(pairs.type, -65536)),
        )
        return [builder.bitcast(half, ir.VectorType(ir.FloatType(), lanes)) for half in halves]

    _emit_tiles(
        builder,
        rows=rows,
        depth=depth,
        left=(x[0], x_stride),
        right=panel_row,
        start=lambda _: [read_floats(builder, bias, I64(at), lanes) for at in (0, lanes)],
        out=(out[0], out_stride),
        ahead=(ahead[0], ahead_step),
        streams=_PANEL_STREAMS,
    )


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

    _emit_tiles(
        builder,
        rows=rows,
        depth=depth,
        left=(x[0], x_stride),
        right=lambda index: [read_floats(builder, cache, builder.mul(index, cache_stride), LANES)],
        start=start,
        out=(out[0], out_stride),
        ahead=(ahead[0], ahead_step),
    )
