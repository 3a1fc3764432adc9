"""Paged attention.

A layer's keys are [blocks, KV heads, head size, block size] and its values [blocks, KV heads, block size,
head size], so that both products run along vectors with no sums across lanes. A vector of keys may take in
unwritten slots, but their lanes are dropped, never multiplied by zero; unwritten values are not used.

A query is one head of one token. The queries of a sequence that share a KV head form bands, and a band meets each
chunk of positions once, tile by tile, so the chunk comes from memory once. Chunks start at fixed positions, which
makes a query's result independent of its band.
"""

import math
from typing import Any

import numpy as np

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
from workers.backends.cpu.native.vectors import LANES, Pointer, at, load, padded, prefetch, record_at, splat, store
from workers.backends.cpu.native.waiting import increment

LAYER = np.dtype(
    [
        *((name, np.int64) for name in ("heads", "kv_heads", "head_size", "block_size", "table_width", "window")),
        ("scale", np.float32),
        ("cap", np.float32),  # 0 for none.
    ]
)

_BAND = 16 * QUERIES
_LOG2_E = 1 / math.log(2)
_PLACES, _PLACES_AHEAD, _SPANS = 0, CHUNK + LANES, 2 * (CHUNK + LANES)
LIST_WORDS = _SPANS + 2 * (CHUNK + MOST_VECTORS)
"""What each thread needs of `lists`."""


def scratch_shape(head_size: int) -> tuple[int, int]:
    """Return what each thread needs of `scratch`: a band's queries, then their states, then a tile's scores."""
    stride = padded(softmax.OUTPUT + head_size)
    return 2 * _BAND + -(-QUERIES * SCORES_STRIDE // stride), stride


@subroutine
def _locate(layer: Any, table: Pointer, kv_head: int, first: int, end: int, places: Pointer, spans: Pointer) -> int:
    """List where the value of each position is, and the spans of `score_tile`. Return the number of spans."""
    size, kv_heads, head_size, count = layer.block_size, layer.kv_heads, layer.head_size, 0
    block, column, end = first // size, first % CHUNK, first % CHUNK + end - first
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


def attend(
    thread: int,
    threads: int,
    sequences: Pointer,
    runs: Pointer,
    tables: Pointer,
    layers: Pointer,
    first_heads: Pointer,
    keys: Pointer,
    values: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    out: Pointer,
    out_stride: int,
    scratch: Pointer,
    scratch_rows: int,
    stride: int,
    lists: Pointer,
    claims: Pointer,
) -> int:
    """Attend for each (slot, start, count) of `runs`. KV head h serves heads `first_heads[h]` up to the next.

    Threads take bands in turn by counting up `claims`, which must start at 0.
    """
    layer = record_at(layers, 0)
    head_size, window, scale, cap = layer.head_size, layer.window, splat(layer.scale * _LOG2_E), layer.cap * _LOG2_E
    queries = at(scratch, thread * scratch_rows * stride)
    states, scores = at(queries, _BAND * stride), at(queries, 2 * _BAND * stride)
    lists = at(lists, thread * LIST_WORDS)
    places, places_ahead, spans = at(lists, _PLACES), at(lists, _PLACES_AHEAD), at(lists, _SPANS)
    turn, claimed, first_row = 0, increment(claims, 0), 0
    for sequence in range(sequences[0]):
        table = at(tables, runs[3 * sequence] * layer.table_width)
        start, count = runs[3 * sequence + 1], runs[3 * sequence + 2]
        band = min(_BAND, -(-count * layer.heads // (threads * QUERIES)) * QUERIES)
        for kv_head in range(layer.kv_heads):
            first_head, group = first_heads[kv_head], first_heads[kv_head + 1] - first_heads[kv_head]
            for first in range(0, count * group, band):
                turn += 1
                if turn <= claimed:
                    continue
                size = min(band, count * group - first)
                token, head = divmod(first, group)
                lowest = max(0, start + token + 1 - window)
                for query in range(size):
                    source = at(qkv, (first_row + token) * qkv_stride + (first_head + head) * head_size)
                    target = at(out, (first_row + token) * out_stride + (first_head + head) * head_size)
                    for index in range(0, head_size, LANES):
                        prefetch(source, band // group * qkv_stride + index)
                        prefetch(target, index)
                        store(queries, query * stride + index, load(source, index) * scale)
                    softmax.begin(at(states, query * stride), head_size)
                    token, head = (token + 1, 0) if head + 1 == group else (token, head + 1)
                length = start + token + (head > 0)

                for chunk in range(lowest & -CHUNK, length, CHUNK):
                    # Keys are prefetched a chunk ahead, and after a band's last, those of what is likely next.
                    later, later_head, later_first, later_end = table, kv_head, chunk + CHUNK, length
                    if later_first >= length:
                        later_head, later_first = (kv_head + 1) % layer.kv_heads, lowest
                        if later_head == 0 and sequence + 1 < sequences[0]:
                            later = at(tables, runs[3 * sequence + 3] * layer.table_width)
                            later_end = runs[3 * sequence + 4] + 1
                            later_first = max(0, later_end - window)
                    later_end = min(later_end, (later_first & -CHUNK) + CHUNK)
                    _locate(layer, later, later_head, later_first, later_end, places_ahead, spans)
                    low = max(0, lowest - chunk)
                    span_count = _locate(layer, table, kv_head, chunk + low, min(length, chunk + CHUNK), places, spans)

                    for tile in range(0, size, QUERIES):
                        height = min(QUERIES, size - tile)
                        high = min(CHUNK, start + (first + tile + height - 1) // group + 1 - chunk)
                        if high <= low:
                            continue
                        needed = span_count
                        while spans[2 * needed - 1] >= high:
                            needed -= 1
                        tile_queries, tile_states = at(queries, tile * stride), at(states, tile * stride)
                        score_tile(
                            height, head_size, tile_queries, stride, keys, layer.block_size, spans, needed, scores,
                            values,
                        )  # fmt: skip
                        token, head = divmod(first + tile, group)
                        for query in range(height):
                            seen = start + token + 1 - chunk
                            state, row = at(tile_states, query * stride), at(scores, query * SCORES_STRIDE)
                            softmax.find_peak(state, row, low, high, seen - window, min(seen, CHUNK), cap)
                            token, head = (token + 1, 0) if head + 1 == group else (token, head + 1)
                        for query in range(height):
                            state, row = at(tile_states, query * stride), at(scores, query * SCORES_STRIDE)
                            softmax.weigh(state, head_size, row, low, high)
                        value_tile(
                            height, head_size, at(scores, low), values, at(places, low), high - low,
                            at(tile_states, softmax.OUTPUT), stride, keys, at(places_ahead, later_first % CHUNK),
                        )  # fmt: skip

                token, head = divmod(first, group)
                for query in range(size):
                    target = at(out, (first_row + token) * out_stride + (first_head + head) * head_size)
                    softmax.finish(at(states, query * stride), head_size, target)
                    token, head = (token + 1, 0) if head + 1 == group else (token, head + 1)
                claimed = increment(claims, 0)
        first_row += count
    return 0
