"""Takes some queries through a range of one KV head's positions, a chunk at a time.

A layer's keys are [blocks, KV heads, head size, block size] and its values [blocks, KV heads, block size,
head size], so that both products run along vectors with no sums across lanes. A vector of keys may take in
unwritten slots, but their lanes are dropped, never multiplied by zero; unwritten values are not used.

All tiles of queries meet one chunk before any meets the next, so it comes from memory once. Chunks start at fixed
positions, which makes a query's result independent of the queries beside it.
"""

from typing import Any

from workers.backends.cpu.kernels import softmax
from workers.backends.cpu.native.attention_tiles import (
    CHUNK,
    MOST_VECTORS,
    QUERIES,
    SCORES_STRIDE,
    score_tile,
    value_tile,
)
from workers.backends.cpu.native.compiler import subroutine
from workers.backends.cpu.native.vectors import LANES, Pointer, at

Stretch = tuple[Pointer, int, int, int]
"""A block table, a KV head, a first position and an end."""

_PLACES_AHEAD, _SPANS = CHUNK + LANES, 2 * (CHUNK + LANES)
LIST_WORDS = _SPANS + 2 * (CHUNK + MOST_VECTORS)


@subroutine
def _locate(layer: Any, stretch: Stretch, places: Pointer, spans: Pointer) -> int:
    """List where each value of the stretch's first chunk is, and the spans of `score_tile`. Return their number."""
    table, kv_head, first, end = stretch
    size, kv_heads, head_size, count = layer.block_size, layer.kv_heads, layer.head_size, 0
    block, column, end = first // size, first % CHUNK, min(CHUNK, first % CHUNK + end - first)
    offset = first - block * size
    while column < end:
        page, held = (table[block] * kv_heads + kv_head) * head_size * size, min(size - offset, end - column, LANES)
        for index in range(LANES):
            places[column + index] = page + (offset + index) * head_size
        spans[2 * count], spans[2 * count + 1] = page + offset, column
        count, offset, column = count + 1, offset + held, column + held
        if offset == size:
            block, offset = block + 1, 0
    for index in range(2 * count, 2 * (count + MOST_VECTORS - 1)):
        spans[index] = spans[index - 2]
    return count


@subroutine
def attend_stretch(
    layer: Any,
    cache: tuple[Pointer, Pointer],
    stretch: Stretch,
    following: Stretch,
    count: int,
    positions: Pointer,
    queries: Pointer,
    states: Pointer,
    stride: int,
    scores: Pointer,
    lists: Pointer,
) -> None:
    """Add the stretch to the `states` of `count` queries, and prefetch the start of the `following` one.

    Unless all queries see all of it, their `positions` must not fall.
    """
    (keys, values), (table, kv_head, lowest, end) = cache, stretch
    head_size, places_ahead, spans = layer.head_size, at(lists, _PLACES_AHEAD), at(lists, _SPANS)
    for chunk in range(lowest & -CHUNK, end, CHUNK):
        ahead = (table, kv_head, chunk + CHUNK, end) if chunk + CHUNK < end else following
        _locate(layer, ahead, places_ahead, spans)
        low = max(0, lowest - chunk)
        span_count = _locate(layer, (table, kv_head, chunk + low, end), lists, spans)
        for first in range(0, count, QUERIES):
            height = min(QUERIES, count - first)
            high = min(CHUNK, positions[first + height - 1] + 1 - chunk)
            if high <= low:
                continue
            needed = span_count
            while spans[2 * needed - 1] >= high:
                needed -= 1
            tile, state = at(queries, first * stride), at(states, first * stride)
            score_tile(height, head_size, tile, stride, keys, layer.block_size, spans, needed, scores, values)
            for query in range(height):
                seen, row = positions[first + query] + 1 - chunk, at(scores, query * SCORES_STRIDE)
                softmax.find_peak(at(state, query * stride), row, low, high, seen - layer.window, seen, layer.cap)
            for query in range(height):
                softmax.weigh(at(state, query * stride), head_size, at(scores, query * SCORES_STRIDE), low, high)
            value_tile(
                height, head_size, at(scores, low), values, at(lists, low), high - low, at(state, softmax.OUTPUT),
                stride, keys, at(places_ahead, ahead[2] % CHUNK),
            )  # fmt: skip
