"""The two products of attention, for a few queries at a time, with every sum held in a register.

Each sum runs along its depth in order, so a query's result does not depend on the queries beside it.
Both read the paged cache where it lies, through lists of offsets.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workers.backends.cpu.native.host import PANEL_COLUMNS
from workers.backends.cpu.native.vectors import (
    I64,
    LANES,
    broadcast,
    constant,
    emit_prefetch,
    multiply_add,
    primitive,
    read_floats,
    write,
)

QUERIES = 6
"""The most queries in a tile."""
MOST_VECTORS = 4
CHUNK = 256
"""Positions are taken so many at a time, counted from the start of the sequence."""
SCORES_STRIDE = CHUNK + LANES

_SUMS = 24 if PANEL_COLUMNS >= 2 * LANES else 4
"""The most sums, in vectors, that leave registers for the factors of a tile more than one vector wide."""
_INT = types.int64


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
    """Return `start + left @ right`. `left` points to each row, and `right` gives the vectors of one step."""
    sums = [[cgutils.alloca_once_value(builder, vector) for vector in row] for row in start]
    with cgutils.for_range(builder, depth) as loop:
        body = builder.block
        vectors = right(loop.index)
        for row, totals in zip(left, sums, strict=True):
            spread = broadcast(builder, builder.load(builder.gep(row, [loop.index])), LANES)
            for total, vector in zip(totals, vectors, strict=True):
                builder.store(multiply_add(builder, spread, vector, builder.load(total)), total)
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


@primitive(types.void, _INT, _INT, None, _INT, None, _INT, None, _INT, None, None)
def score_tile(
    builder: Any, queries: Any, head_size: Any, query: Any, stride: Any, keys: Any, block_size: Any, spans: Any,
    span_count: Any, scores: Any, ahead: Any,
) -> None:  # fmt: skip
    """Multiply queries by keys. A span is the offset of a vector of keys, and the column for its scores.

    Spans are stored in order, so each overwrites what the one before ran over. Up to `MOST_VECTORS - 1` more than
    `span_count` are done. What is read of `keys` is prefetched of `ahead`.
    """
    for height, width in _each_height(builder, queries):
        with cgutils.for_range_slice(builder, I64(0), span_count, I64(width)) as (first, _):
            words = builder.gep(spans[0], [builder.mul(first, I64(2))])
            offsets = [builder.load(builder.gep(words, [I64(2 * span)])) for span in range(width)]

            def right(step: Any, offsets: list[Any] = offsets) -> list[Any]:
                places = [builder.add(offset, builder.mul(step, block_size)) for offset in offsets]
                for place in places:
                    emit_prefetch(builder, ahead[0], place)
                return [read_floats(builder, keys, place, LANES) for place in places]

            zeros = [[constant(ir.VectorType(ir.FloatType(), LANES), 0)] * width] * height
            sums = _multiply(builder, head_size, _rows(builder, query[0], stride, height), right, zeros)
            for span in range(width):
                column = builder.load(builder.gep(words, [I64(2 * span + 1)]))
                for row, totals in zip(_rows(builder, scores[0], I64(SCORES_STRIDE), height), sums, strict=True):
                    write(builder, row, column, totals[span])


@primitive(types.void, _INT, _INT, None, None, None, _INT, None, _INT, None, None)
def value_tile(
    builder: Any, queries: Any, head_size: Any, weights: Any, values: Any, places: Any, depth: Any, out: Any,
    stride: Any, ahead: Any, places_ahead: Any,
) -> None:  # fmt: skip
    """Add to `out` the weighted sum of the `depth` values at `places`, and prefetch as many at `places_ahead`."""

    def add_columns(height: int, width: int, first: Any) -> None:
        columns = [builder.add(first, I64(vector * LANES)) for vector in range(width)]

        def right(step: Any) -> list[Any]:
            place, later = (builder.load(builder.gep(each[0], [step])) for each in (places, places_ahead))
            for column in columns[:: 1 if values[1] == types.float32 else 2]:
                emit_prefetch(builder, ahead[0], builder.add(later, column))
            return [read_floats(builder, values, builder.add(place, column), LANES) for column in columns]

        targets = _rows(builder, out[0], stride, height)
        start = [[read_floats(builder, (row, out[1]), column, LANES) for column in columns] for row in targets]
        sums = _multiply(builder, depth, _rows(builder, weights[0], I64(SCORES_STRIDE), height), right, start)
        for row, totals in zip(targets, sums, strict=True):
            for column, total in zip(columns, totals, strict=True):
                write(builder, row, column, total)

    for height, width in _each_height(builder, queries):
        whole = builder.and_(head_size, I64(-width * LANES)) if width > 1 else I64(0)
        for start, end, step in [(I64(0), whole, width)] * (width > 1) + [(whole, head_size, 1)]:
            with cgutils.for_range_slice(builder, start, end, I64(step * LANES)) as (first, _):
                add_columns(height, step, first)
