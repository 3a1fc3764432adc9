"""A few rows times one panel, with every sum held in a register; and one column of a panel, read back.

Rows come as float32, or as 16-bit integers with a scale for each segment, of which a lane multiplies two at once.
Within a segment integer sums are exact and float sums run in order, and segments are added in order. So a row's
result does not depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workers.backends.cpu.native.formats import (
    END_LINE,
    FIRST_INPUT,
    FIRST_LINE,
    GROUP,
    I8,
    I16,
    LAYOUT_WORDS,
    SEGMENT_WORDS,
    SEGMENTS,
    Panel,
    word,
)
from workers.backends.cpu.native.host import PANEL_COLUMNS
from workers.backends.cpu.native.vectors import (
    F32,
    I32,
    I64,
    LANES,
    VECTOR,
    broadcast,
    call,
    constant,
    multiply_add,
    primitive,
    read,
    write,
)

_INT = types.int64
_HALF = PANEL_COLUMNS // 2
_HALVES = (0, _HALF)
_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_CACHE_LINE = 64
_INTO_L1 = 3


def add_pair_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Take each 32-bit lane of `a` and `b` as two 16-bit integers. LLVM makes one instruction of it if it can."""
    halves = (builder.bitcast(vector, ir.VectorType(I16, 2 * _HALF)) for vector in (a, b))
    total = builder.add(total, call(builder, _PAIR_PRODUCTS[_HALF], total.type, *halves))
    # Empty assembly keeps the sums in this order. LLVM would put them off, and spill the terms that then wait.
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], side_effect=True)


class _Tile:
    def __init__(self, builder: Any, x: Any, x_stride: Any, panel: Panel, out: Any, out_stride: Any) -> None:
        self._builder, self._panel = builder, panel
        self._x, self._x_stride, self._out, self._out_stride = x[0], x_stride, out, out_stride
        self._fixed = x[1] == types.int16
        self._zero = constant(ir.VectorType(I32 if self._fixed else F32, _HALF), 0)

    def start(self, rows: int) -> None:
        for half in _HALVES:
            bias = self._panel.bias(I64(half))
            for row in range(rows):
                write(self._builder, self._out, self._place(I64(row), self._out_stride, I64(half)), bias)

    def multiply(self, rows: int, segment: Any, ahead: Any, ahead_step: Any) -> list[list[Any]]:
        """Return a segment's sums, for each row and each half of the panel."""
        builder, panel = self._builder, self._panel
        sums = [[cgutils.alloca_once_value(builder, self._zero) for _ in _HALVES] for _ in range(rows)]
        zero_points = [panel.zero_points(word(builder, segment, GROUP), I64(half)) for half in _HALVES]
        unpack, at_once = (panel.pairs, 2) if self._fixed else (panel.floats, 1)
        add_products = add_pair_products if self._fixed else multiply_add
        lines = word(builder, segment, FIRST_LINE), word(builder, segment, END_LINE)
        with cgutils.for_range_slice(builder, *lines, I64(1)) as (line, _):
            self._prefetch(ahead, ahead_step, line)
            halves = [
                unpack(self._place(line, I64(PANEL_COLUMNS), I64(half)), zeros)
                for half, zeros in zip(_HALVES, zero_points, strict=True)
            ]
            for step, vectors in enumerate(zip(*halves, strict=True)):
                depth = self._place(line, I64(panel.format.per_word), I64(step * at_once))
                for row in range(rows):
                    place = self._place(I64(row), self._x_stride, depth)
                    spread = broadcast(builder, read(builder, self._x, place, self._zero.type.element), _HALF)
                    for total, vector in zip(sums[row], vectors, strict=True):
                        builder.store(add_products(builder, spread, vector, builder.load(total)), total)
        return [[builder.load(total) for total in row] for row in sums]

    def add(self, sums: list[list[Any]], group: Any, x_scales: Any) -> None:
        """Scale a segment's sums and add them to the output. `x_scales` has one for each row."""
        builder, floats = self._builder, ir.VectorType(F32, _HALF)
        scales = [self._panel.scales(self._place(group, I64(PANEL_COLUMNS), I64(half))) for half in _HALVES]
        for row, totals in enumerate(sums):
            for half, total, scale in zip(_HALVES, totals, scales, strict=True):
                if self._fixed:
                    x_scale = broadcast(builder, word(builder, x_scales, row), _HALF)
                    total = builder.fmul(builder.sitofp(total, floats), x_scale)
                place = self._place(I64(row), self._out_stride, I64(half))
                before = read(builder, self._out, place, floats)
                write(builder, self._out, place, multiply_add(builder, total, scale, before))

    def _prefetch(self, ahead: Any, step: Any, line: Any) -> None:
        """Touch `step` bytes often enough to miss no cache line, counting a line's share of int4's many scales."""
        builder = self._builder
        touches = -(-PANEL_COLUMNS * self._panel.format.word_bytes // _CACHE_LINE) + (self._panel.name == "int4")
        for touch in range(touches):
            offset = self._place(line, step, builder.udiv(builder.mul(step, I64(touch)), I64(touches)))
            _prefetch(builder, builder.gep(builder.bitcast(ahead, I8.as_pointer()), [offset]))

    def _place(self, index: Any, stride: Any, offset: Any) -> Any:
        return self._builder.add(self._builder.mul(index, stride), offset)


def _prefetch(builder: Any, address: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(_INTO_L1), I32(1))


@primitive(types.void, _INT, _INT)
def prefetch(builder: Any, address: Any, size: Any) -> None:
    with cgutils.for_range_slice(builder, address, builder.add(address, size), I64(_CACHE_LINE)) as (line, _):
        _prefetch(builder, builder.inttoptr(line, I8.as_pointer()))


def _segment(builder: Any, layout: Any, index: Any) -> Any:
    return builder.gep(layout, [builder.add(builder.mul(index, I64(SEGMENT_WORDS)), I64(LAYOUT_WORDS))])


@primitive(types.void, _INT, None, _INT, None, _INT, None, None, None, _INT, None, _INT)
def panel_tile(
    builder: Any,
    rows: Any,
    x: Any,
    x_stride: Any,
    x_scales: Any,
    scales_stride: Any,
    panel: Any,
    layout: Any,
    out: Any,
    out_stride: Any,
    ahead: Any,
    ahead_step: Any,
) -> None:
    """out[rows, PANEL_COLUMNS] = bias + x @ panel, emitted once for each count of rows.

    `x_scales` is [segments, rows]. For each line of the panel, `ahead_step` more bytes of `ahead` are prefetched.
    """
    source = Panel(builder, panel, layout[0], _HALF)
    tile = _Tile(builder, x, x_stride, source, out[0], out_stride)
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for count in range(1, source.format.tile_rows + 1):
        case = builder.append_basic_block(f"tile.{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        tile.start(count)
        with cgutils.for_range(builder, word(builder, layout[0], SEGMENTS)) as loop:
            segment = _segment(builder, layout[0], loop.index)
            sums = tile.multiply(count, segment, ahead[0], ahead_step)
            scales = builder.gep(x_scales[0], [builder.mul(loop.index, scales_stride)])
            tile.add(sums, word(builder, segment, GROUP), scales)
        builder.branch(done)
    builder.position_at_end(done)


@primitive(types.void, None, None, _INT, None)
def add_column(builder: Any, panel: Any, layout: Any, column: Any, out: Any) -> None:
    """Add the weights of one of a panel's outputs to `out`. Only the last segment may have padding, as it is added."""
    source = Panel(builder, panel, layout[0], 1)

    def place(index: Any) -> Any:
        return builder.add(builder.mul(index, I64(PANEL_COLUMNS)), column)

    with cgutils.for_range(builder, word(builder, layout[0], SEGMENTS)) as loop:
        segment = _segment(builder, layout[0], loop.index)
        group, first, end = (word(builder, segment, at) for at in (GROUP, FIRST_LINE, END_LINE))
        scale, zero_point = source.scales(place(group)), source.zero_points(group, column)
        target = builder.gep(out[0], [word(builder, segment, FIRST_INPUT)])
        with cgutils.for_range_slice(builder, first, end, I64(1)) as (line, count):
            for index, value in enumerate(source.floats(place(line), zero_point)):
                at = builder.add(builder.mul(count, I64(source.format.per_word)), I64(index))
                write(builder, target, at, multiply_add(builder, value, scale, read(builder, target, at, value.type)))


@primitive(types.void, None, _INT, VECTOR)
def store_staged(builder: Any, target: Any, offset: Any, vector: Any) -> None:
    """Store as float32, or rounded to 16-bit integers: adding 1.5 * 2**23 leaves one in the low bits."""
    if target[1] == types.int16:
        bits = builder.bitcast(builder.fadd(vector, constant(vector.type, 1.5 * 2**23)), ir.VectorType(I32, LANES))
        vector = builder.trunc(bits, ir.VectorType(I16, LANES))
    write(builder, target[0], offset, vector)


@primitive(None, None, _INT)
def pointer_to(builder: Any, like: Any, address: Any) -> Any:
    return builder.inttoptr(address, like[0].type)
