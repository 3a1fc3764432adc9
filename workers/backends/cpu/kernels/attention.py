"""Paged attention.

A layer's keys are [blocks, KV heads, head size, block size] and its values [blocks, KV heads, block size,
head size], so that both products run along vectors with no sums across lanes. A vector of keys may take in
unwritten slots, but their lanes are dropped, never multiplied by zero; unwritten values are not loaded.
"""

import math

from workers.backends.cpu.kernels.sharing import share
from workers.backends.cpu.native.compiler import subroutine
from workers.backends.cpu.native.host import TILE_ROWS
from workers.backends.cpu.native.tiles import cache_tile
from workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    at,
    exp,
    keep_first,
    load,
    max_lanes,
    maximum,
    splat,
    store,
    store_one,
    sum_lanes,
)


def rotate_and_cache(
    thread: int,
    threads: int,
    rows: Pointer,
    token_slots: Pointer,
    positions: Pointer,
    tables: Pointer,
    table_width: int,
    block_size: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    keys: Pointer,
    values: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    rotary: int,
    rotations: Pointer,
) -> int:
    """Apply RoPE to the queries and keys in `qkv`, if `rotary`, and write keys and values to the cache."""
    half = head_size // 2
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        source, position = at(qkv, row * qkv_stride), positions[row]
        cos, sin = at(rotations, position * head_size), at(rotations, position * head_size + half)
        for head in range(heads + kv_heads if rotary else 0):
            lows, highs = at(source, head * head_size), at(source, head * head_size + half)
            for index in range(half):
                low, high = lows[index], highs[index]
                lows[index] = low * cos[index] - high * sin[index]
                highs[index] = high * cos[index] + low * sin[index]
        block, offset = tables[token_slots[row] * table_width + position // block_size], position % block_size
        for head in range(kv_heads):
            page = (block * kv_heads + head) * head_size * block_size
            key, value = (
                at(source, (heads + head) * head_size),
                at(source, (heads + kv_heads + head) * head_size),
            )
            for index in range(head_size):
                store_one(keys, page + index * block_size + offset, key[index])
            for index in range(head_size):
                store_one(values, page + offset * head_size + index, value[index])
    return 0


@subroutine
def _exponentiate(scores: Pointer, visible: int, length: int) -> float:
    """Turn the first `visible` scores into softmax weights and the rest of `length` into 0. Return their sum."""
    peak = splat(-math.inf)
    for index in range(0, visible, LANES):
        peak = maximum(peak, keep_first(load(scores, index), visible - index, -math.inf))
    peak, total = splat(max_lanes(peak)), splat(0)
    for index in range(0, length, LANES):
        weights = keep_first(exp(load(scores, index) - peak), visible - index, 0)
        store(scores, index, weights)
        total = total + weights
    return sum_lanes(total)  # type: ignore[no-any-return]


def attend(
    thread: int,
    threads: int,
    sequences: Pointer,
    runs: Pointer,
    tables: Pointer,
    table_width: int,
    block_size: int,
    first_heads: Pointer,
    kv_heads: int,
    head_size: int,
    keys: Pointer,
    values: Pointer,
    value_bytes: int,
    qkv: Pointer,
    qkv_stride: int,
    out: Pointer,
    out_stride: int,
    scratch: Pointer,
    stride: int,
    scores_at: int,
) -> int:
    """Attend for each (slot, start, count) of `runs`. KV head h serves heads `first_heads[h]` up to the next.

    The queries of one sequence that share a KV head go through in tiles, so they share its reads. Each row of
    a thread's `scratch` holds one query, later its result, and from `scores_at` on its scores.
    """
    tile = at(scratch, thread * TILE_ROWS * stride)
    scores = at(tile, scores_at)
    totals = at(scores, -1)
    page_size, scale = head_size * block_size, splat(1 / math.sqrt(head_size))
    turn, first_row = 0, 0
    for sequence in range(sequences[0]):
        table = at(tables, runs[3 * sequence] * table_width)
        start, count = runs[3 * sequence + 1], runs[3 * sequence + 2]
        for kv_head in range(kv_heads):
            first_head, group = first_heads[kv_head], first_heads[kv_head + 1] - first_heads[kv_head]
            head_keys, head_values = at(keys, kv_head * page_size), at(values, kv_head * page_size)
            for first in range(0, count * group, TILE_ROWS):
                turn += 1
                if turn % threads != thread:
                    continue
                rows = min(TILE_ROWS, count * group - first)
                length = start + (first + rows - 1) // group + 1
                last_block = (length - 1) // block_size

                for row in range(rows):
                    token, head = first_row + (first + row) // group, first_head + (first + row) % group
                    query = at(qkv, token * qkv_stride + head * head_size)
                    for index in range(0, head_size, LANES):
                        store(tile, row * stride + index, load(query, index) * scale)

                for block in range(last_block + 1):
                    page = at(head_keys, table[block] * kv_heads * page_size)
                    ahead = at(head_keys, table[min(block + 2, last_block)] * kv_heads * page_size)
                    for offset in range(0, min(block_size, length - block * block_size), LANES):
                        target = at(scores, block * block_size + offset)
                        cache_tile(
                            rows, head_size, tile, stride, at(page, offset), block_size, target, stride,
                            False, at(ahead, offset), block_size * value_bytes,
                        )  # fmt: skip

                for row in range(rows):
                    visible = start + (first + row) // group + 1
                    totals[row * stride] = _exponentiate(at(scores, row * stride), visible, length)

                for block in range(last_block + 1):
                    page = at(head_values, table[block] * kv_heads * page_size)
                    ahead = at(head_values, table[min(block + 2, last_block)] * kv_heads * page_size)
                    depth, weights = (
                        min(block_size, length - block * block_size),
                        at(scores, block * block_size),
                    )
                    for index in range(0, head_size, LANES):
                        cache_tile(
                            rows, depth, weights, stride, at(page, index), head_size, at(tile, index), stride,
                            block > 0, at(ahead, index * block_size), LANES * value_bytes,
                        )  # fmt: skip

                for row in range(rows):
                    token, head = first_row + (first + row) // group, first_head + (first + row) % group
                    target, total = at(out, token * out_stride + head * head_size), totals[row * stride]
                    for index in range(head_size):
                        target[index] = tile[row * stride + index] / total
        first_row += count
    return 0
