"""Rotating queries and keys, and writing keys and values to their blocks, in one kernel."""

import triton.language as tl
from torch import Tensor

from workers.backends.cuda.kernels.fp8 import to_cache
from workers.backends.cuda.kernels.jit import ceil_div, jit, jit_varying, power_of_two
from workers.backends.cuda.kernels.records import read_token


def rotate_and_store(qkv: Tensor, tokens: Tensor, rotations: Tensor | None, cache: Tensor, table: Tensor) -> None:
    """Rotate the queries of `qkv` in place, and store its rotated keys and its values in `cache`.

    `cache` is [keys and values, blocks, KV heads, block size, head size] and `table` is [slots, width].
    """
    _, _, kv_heads, block_size, head_size = cache.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    _rotate_and_store[(len(qkv),)](
        *(qkv, tokens, rotations, cache[0], cache[1], table, table.stride(0)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        PADDED_HEADS=power_of_two(heads),
        PADDED_KV_HEADS=power_of_two(kv_heads),
        PADDED_HALF=power_of_two(ceil_div(head_size, 2)),
        num_warps=8 if heads * head_size >= 4096 else 4,
    )


@jit_varying("table")
def _rotate_and_store(
    qkv: tl.tensor,
    tokens: tl.tensor,
    rotations: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    live, slot, position = read_token(tokens, row)
    if not live:
        return
    HALF: tl.constexpr = (HEAD_SIZE + 1) // 2
    dims = tl.arange(0, PADDED_HALF)[None, :]
    block = tl.load(table + slot * table_stride + position // BLOCK_SIZE).to(tl.int64)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * HEAD_SIZE)

    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    in_low, in_high = (kv_heads < KV_HEADS) & (dims < HALF), (kv_heads < KV_HEADS) & (dims < HEAD_SIZE - HALF)
    key = source + (HEADS + kv_heads) * HEAD_SIZE + dims
    value = key + KV_HEADS * HEAD_SIZE
    key_low, key_high = tl.load(key, in_low), tl.load(key + HALF, in_high)
    value_low, value_high = tl.load(value, in_low), tl.load(value + HALF, in_high)

    if rotations is not None:
        angles = rotations + position * HEAD_SIZE + dims
        cos, sin = tl.load(angles, dims < HALF), tl.load(angles + HALF, dims < HALF)
        key_low, key_high = _rotate(key_low, key_high, cos, sin)
        heads = tl.arange(0, PADDED_HEADS)[:, None]
        query, inside = source + heads * HEAD_SIZE + dims, (heads < HEADS) & (dims < HALF)
        query_low, query_high = _rotate(tl.load(query, inside), tl.load(query + HALF, inside), cos, sin)
        tl.debug_barrier()  # The compiler may have one thread load a value that another overwrites.
        tl.store(query, query_low, inside)
        tl.store(query + HALF, query_high, inside)

    place = ((block * KV_HEADS + kv_heads) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE + dims
    tl.store(keys + place, to_cache(key_low, keys), in_low)
    tl.store(keys + place + HALF, to_cache(key_high, keys), in_high)
    tl.store(values + place, to_cache(value_low, values), in_low)
    tl.store(values + place + HALF, to_cache(value_high, values), in_high)


@jit
def _rotate(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    x, y = low.to(tl.float32), high.to(tl.float32)
    return (x * cos - y * sin).to(low.dtype), (y * cos + x * sin).to(low.dtype)
