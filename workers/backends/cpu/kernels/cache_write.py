"""What precedes attention: queries and keys are normed and rotated, and keys and values go to the cache."""

import math

import numpy as np

from workers.backends.cpu.kernels.sharing import share
from workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    at,
    fma,
    keep_first,
    load,
    record_at,
    scatter,
    splat,
    store,
    store_one,
    sum_lanes,
)


def norm_heads(
    thread: int,
    threads: int,
    rows: Pointer,
    heads: int,
    kv_heads: int,
    head_size: int,
    query_weight: Pointer,
    key_weight: Pointer,
    eps: Pointer,
    qkv: Pointer,
    stride: int,
) -> int:
    """RMS-norm each head of queries and of keys."""
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        for head in range(heads + kv_heads):
            values, weight = at(qkv, row * stride + head * head_size), query_weight if head < heads else key_weight
            squares = splat(0)
            for index in range(0, head_size, LANES):
                vector = keep_first(load(values, index), head_size - index, 0)
                squares = fma(vector, vector, squares)
            scale = np.float32(1 / math.sqrt(sum_lanes(squares) / head_size + eps[0]))
            for index in range(head_size):
                values[index] *= scale * weight[index]
    return 0


def rotate(
    thread: int,
    threads: int,
    rows: Pointer,
    positions: Pointer,
    rotations: Pointer,
    half: int,
    heads: int,
    head_size: int,
    qkv: Pointer,
    stride: int,
) -> int:
    """Apply RoPE to the first `2 * half` values of each of the first `heads` heads."""
    whole = half & -LANES
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        cos = at(rotations, positions[row] * 2 * half)
        sin = at(cos, half)
        for head in range(heads):
            lows = at(qkv, row * stride + head * head_size)
            highs = at(lows, half)
            for index in range(0, whole, LANES):
                low, high, cosines, sines = load(lows, index), load(highs, index), load(cos, index), load(sin, index)
                store(lows, index, low * cosines - high * sines)
                store(highs, index, high * cosines + low * sines)
            for index in range(whole, half):
                one, other = lows[index], highs[index]
                lows[index] = one * cos[index] - other * sin[index]
                highs[index] = other * cos[index] + one * sin[index]
    return 0


def write_cache(
    thread: int,
    threads: int,
    rows: Pointer,
    token_slots: Pointer,
    positions: Pointer,
    tables: Pointer,
    layers: Pointer,
    keys: Pointer,
    values: Pointer,
    qkv: Pointer,
    stride: int,
    claims: Pointer,
) -> int:
    """Also reset `claims` for `attend`, which comes next."""
    layer = record_at(layers, 0)
    kv_heads, head_size, block_size = layer.kv_heads, layer.head_size, layer.block_size
    claims[0], whole = 0, head_size & -LANES
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        entry, offset = divmod(positions[row], block_size)
        block = tables[token_slots[row] * layer.table_width + entry]
        for head in range(kv_heads):
            page = (block * kv_heads + head) * head_size * block_size
            key = at(qkv, row * stride + (layer.heads + head) * head_size)
            value, place = at(key, kv_heads * head_size), page + offset * head_size
            for index in range(0, whole, LANES):
                scatter(keys, page + index * block_size + offset, block_size, load(key, index))
                store(values, place + index, load(value, index))
            for index in range(whole, head_size):
                store_one(keys, page + index * block_size + offset, key[index])
                store_one(values, place + index, value[index])
    return 0
