"""The two products of attention, for a few queries at a time, with every sum held in a register.

Float sums run in order and integer sums are exact, so a query's result does not depend on the queries beside it.
Both read the paged cache where it lies, through lists of offsets.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lockstep.workers.backends.cpu.native.host import PANEL_COLUMNS
from lockstep.workers.backends.cpu.native.pairs import add_pair_products
from lockstep.workers.backends.cpu.native.vectors import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    broadcast,
    constant,
    emit_prefetch,
    join,
    multiply_add,
    pick_lanes,
    primitive,
    read,
    split,
    write,
)

QUERIES = 6
"""The most queries in a tile."""
MOST_VECTORS = 4
CHUNK = 256
"""Positions are taken so many at a time, counted from the start of the sequence."""
SCORES_STRIDE = CHUNK + LANES
WEIGHTS_SCALE = CHUNK
"""Where a row of weights in fixed point has its scale."""

_SUMS = 24 if PANEL_COLUMNS >= 2 * LANES else 4
"""The most sums, in vectors, that leave registers for the factors of a tile more than one vector wide."""
_INT, _STRIDE = types.int64, I64(SCORES_STRIDE)


def _each_height(builder: Any, queries: Any) -> Iterator[tuple[int, int]]:
    """Switch on the number of queries. Yield each with its tile's width in vectors, for its code to be emitted."""
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(queries, done)
    for height in range(1, QUERIES + 1):
        case = builder.append_basic_block(f"tile.{height}")
        switch.add_case(I64(height), case)
        builder.position_at_end(case)
        yield height, max((width for width in (2, MOST_VECTORS) if width * height <= _SUMS), default=1)
        builder.branch(done)
    builder.position_at_end(done)


def _multiply(
    builder: Any, depth: Any, left: list[Any], right: Callable[[Any], list[Any]], start: list[list[Any]]
) -> list[list[Any]]:
    """Return `start + left @ right`. `left` points to each row's words, and `right` gives the vectors of one step."""
    sums = [[cgutils.alloca_once_value(builder, vector) for vector in row] for row in start]
    word = start[0][0].type.element
    add_products = add_pair_products if word == I32 else multiply_add
    with cgutils.for_range(builder, depth) as loop:
        body = builder.block
        vectors = right(loop.index)
        for row, totals in zip(left, sums, strict=True):
            spread = broadcast(builder, read(builder, row, loop.index, word), LANES)
            for total, vector in zip(totals, vectors, strict=True):
                builder.store(add_products(builder, spread, vector, builder.load(total)), total)
    body.terminator.set_metadata("llvm.loop", _never_unrolled(builder.module))
    return [[builder.load(total) for total in totals] for totals in sums]


def _never_unrolled(module: Any) -> Any:
    """Return a loop's metadata, which must begin with itself. Two steps at once do not fit in the registers."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    return node


def _rows(builder: Any, first: Any, stride: Any, height: int) -> list[Any]:
    return [builder.gep(first, [builder.mul(stride, I64(row))]) for row in range(height)]


@primitive(types.void, None, _INT, _INT)
def count_up(builder: Any, out: Any, start: Any, step: Any) -> None:
    """Write `LANES` evenly spaced offsets."""
    steps = builder.mul(ir.Constant(ir.VectorType(I64, LANES), list(range(LANES))), broadcast(builder, step, LANES))
    write(builder, out[0], I64(0), builder.add(broadcast(builder, start, LANES), steps))


@primitive(types.void, _INT, _INT, None, _INT, None, _INT, None, _INT, None, None)
def score_tile(
    builder: Any, queries: Any, head_words: Any, query: Any, stride: Any, keys: Any, block_size: Any, spans: Any,
    span_count: Any, scores: Any, ahead: Any,
) -> None:  # fmt: skip
    """Multiply queries, each of which is followed by its scale, by keys.

    A span is the offset of a vector of keys, and the column for its scores. Spans are stored in order, so each
    overwrites what the one before ran over. Up to `MOST_VECTORS - 1` more than `span_count` are done. What is read of
    `keys` is prefetched of `ahead`.
    """
    words = INTS if keys[1] == types.int32 else FLOATS
    for height, width in _each_height(builder, queries):
        sources, targets = _rows(builder, query[0], stride, height), _rows(builder, scores[0], _STRIDE, height)
        with cgutils.for_range_slice(builder, I64(0), span_count, I64(width)) as (first, _):
            listed = builder.gep(spans[0], [builder.mul(first, I64(2))])
            offsets = [read(builder, listed, I64(2 * span), I64) for span in range(width)]

            def right(step: Any, offsets: list[Any] = offsets) -> list[Any]:
                places = [builder.add(offset, builder.mul(step, block_size)) for offset in offsets]
                for place in places:
                    emit_prefetch(builder, ahead[0], place)
                return [read(builder, keys[0], place, words) for place in places]

            sums = _multiply(builder, head_words, sources, right, [[constant(words, 0)] * width] * height)
            for span, offset in enumerate(offsets):
                column, totals = read(builder, listed, I64(2 * span + 1), I64), [row[span] for row in sums]
                if words == INTS:
                    scales = read(builder, keys[0], builder.add(offset, builder.mul(head_words, block_size)), FLOATS)
                    totals = [builder.fmul(builder.sitofp(total, FLOATS), scales) for total in totals]
                for source, target, total in zip(sources, targets, totals, strict=True):
                    scale = broadcast(builder, read(builder, source, head_words, F32), LANES)
                    write(builder, target, column, builder.fmul(total, scale))


class _ValueTile:
    """Emits the columns of `value_tile`. Rows, and both lists of places, are given from the first position on."""

    def __init__(self, builder: Any, depth: Any, values: Any, places: Any, ahead: Any, places_ahead: Any) -> None:
        self._builder, self._depth = builder, depth
        self._values, self._places, self._ahead, self._places_ahead = values, places, ahead, places_ahead

    def add_floats(self, weights: list[Any], targets: list[Any], first: Any, width: int) -> None:
        builder = self._builder
        columns = [builder.add(first, I64(vector * LANES)) for vector in range(width)]

        def right(step: Any) -> list[Any]:
            return split(builder, self._read(step, first, ir.VectorType(F32, width * LANES), width), LANES)

        start = [[read(builder, row, column, FLOATS) for column in columns] for row in targets]
        for row, totals in zip(targets, _multiply(builder, self._depth, weights, right, start), strict=True):
            write(builder, row, first, join(builder, totals))

    def add_fixed(self, weights: list[Any], scales: list[Any], targets: list[Any], first: Any, width: int) -> None:
        """Take two positions at a step, interleaved in the order that costs least, and undo that order at the end."""
        builder, count = self._builder, width * LANES
        register = min(PANEL_COLUMNS, count)
        order = sorted(range(count), key=lambda lane: (lane // register, lane % 8 // 4))
        first_word, floats = builder.ashr(first, I64(1)), ir.VectorType(F32, count)

        def right(step: Any) -> list[Any]:
            positions = (builder.add(builder.shl(step, I64(1)), I64(odd)) for odd in (0, 1))
            both = [self._read(each, first_word, ir.VectorType(I16, count), -(-width // 2)) for each in positions]
            pairs = pick_lanes(builder, (lane + side for lane in order for side in (0, count)), *both)
            return split(builder, builder.bitcast(pairs, ir.VectorType(I32, count)), LANES)

        steps = builder.ashr(builder.add(self._depth, I64(1)), I64(1))
        sums = _multiply(builder, steps, weights, right, [[constant(INTS, 0)] * width] * len(weights))
        for row, scale, totals in zip(targets, scales, sums, strict=True):
            total = builder.sitofp(pick_lanes(builder, map(order.index, range(count)), join(builder, totals)), floats)
            spread = broadcast(builder, builder.load(scale), count)
            write(builder, row, first, multiply_add(builder, total, spread, read(builder, row, first, floats)))

    def _read(self, position: Any, word: Any, vector_type: Any, lines: int) -> Any:
        builder = self._builder
        place, later = (
            builder.add(read(builder, each, position, I64), word) for each in (self._places, self._places_ahead)
        )
        for line in range(lines):
            emit_prefetch(builder, self._ahead, builder.add(later, I64(line * LANES)))
        return read(builder, self._values, place, vector_type)


@primitive(types.void, _INT, _INT, None, _INT, _INT, None, None, None, _INT, None, None)
def value_tile(
    builder: Any, queries: Any, head_size: Any, weights: Any, low: Any, high: Any, values: Any, places: Any, out: Any,
    stride: Any, ahead: Any, places_ahead: Any,
) -> None:  # fmt: skip
    """Add to `out` the weighted values at the `places` from `low` to `high`, and prefetch those at `places_ahead`."""
    here, later = (builder.gep(each[0], [low]) for each in (places, places_ahead))
    tile = _ValueTile(builder, builder.sub(high, low), values[0], here, ahead[0], later)

    def from_low(row: Any, value_type: Any) -> Any:
        return builder.bitcast(builder.gep(builder.bitcast(row, value_type.as_pointer()), [low]), row.type)

    for height, width in _each_height(builder, queries):
        rows, targets = _rows(builder, weights[0], _STRIDE, height), _rows(builder, out[0], stride, height)
        whole = builder.and_(head_size, I64(-width * LANES)) if width > 1 else I64(0)
        for start, end, step in [(I64(0), whole, width)] * (width > 1) + [(whole, head_size, 1)]:
            with cgutils.for_range_slice(builder, start, end, I64(step * LANES)) as (first, _):
                if values[1] == types.int32:
                    scales = [builder.gep(row, [I64(WEIGHTS_SCALE)]) for row in rows]
                    tile.add_fixed([from_low(row, I16) for row in rows], scales, targets, first, step)
                else:
                    tile.add_floats([from_low(row, F32) for row in rows], targets, first, step)
