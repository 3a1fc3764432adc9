"""Norming and rotating queries and keys, and writing keys and values to their blocks, in one kernel."""

import triton.language as tl
from torch import Tensor

from workers.backends.cuda.kernels.fp8 import to_cache
from workers.backends.cuda.kernels.jit import jit, jit_varying, power_of_two
from workers.backends.cuda.kernels.records import read_token


def rotate_and_store(
    qkv: Tensor,
    tokens: Tensor,
    rotations: Tensor | None,
    cache: Tensor,
    table: Tensor,
    gains: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> None:
    """Rotate the queries of `qkv` in place, and store its rotated keys and its values in `cache`.

    `cache` is [keys and values, blocks, KV heads, block size, head size] and `table` is [slots, width].
    With `gains`, those of queries and of keys, each head is RMS-normed first.
    """
    _, _, kv_heads, block_size, head_size = cache.shape
    heads, pairs = qkv.shape[1] // head_size - 2 * kv_heads, 0 if rotations is None else rotations.shape[1] // 2
    _rotate_and_store[(len(qkv),)](
        *(qkv, tokens, rotations, cache[0], cache[1], table, table.stride(0), *(gains or (None, None)), eps),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        PAIRS=pairs,
        PADDED_HEADS=power_of_two(heads),
        PADDED_KV_HEADS=power_of_two(kv_heads),
        PADDED_SIZE=power_of_two(head_size),
        PADDED_PAIRS=power_of_two(pairs),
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
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    live, slot, position = read_token(tokens, row)
    if not live:
        return
    block = tl.load(table + slot * table_stride + position // BLOCK_SIZE).to(tl.int64)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * HEAD_SIZE)
    dims, pairs = tl.arange(0, PADDED_SIZE)[None, :], tl.arange(0, PADDED_PAIRS)[None, :]

    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    key, in_use = source + (HEADS + kv_heads) * HEAD_SIZE, kv_heads < KV_HEADS
    place = ((block * KV_HEADS + kv_heads) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE
    value = tl.load(key + KV_HEADS * HEAD_SIZE + dims, in_use & (dims < HEAD_SIZE))
    tl.store(values + place + dims, to_cache(value, values), in_use & (dims < HEAD_SIZE))
    _norm_and_rotate(key, keys, place, in_use, key_gain, eps, rotations, position, dims, pairs, HEAD_SIZE, PAIRS)
    if PAIRS > 0 or query_gain is not None:
        heads = tl.arange(0, PADDED_HEADS)[:, None]
        at, inside = heads * HEAD_SIZE, heads < HEADS
        _norm_and_rotate(
            source + at, source, at, inside, query_gain, eps, rotations, position, dims, pairs, HEAD_SIZE, PAIRS
        )


@jit
def _norm_and_rotate(
    heads: tl.tensor,
    target: tl.tensor,
    places: tl.tensor,
    in_use: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    rotations: tl.tensor,
    position: tl.tensor,
    dims: tl.tensor,
    pairs: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Write `heads` to their `places` in `target`, which may be where they are."""
    DTYPE: tl.constexpr = heads.dtype.element_ty
    if gain is not None or 2 * PAIRS < HEAD_SIZE:
        whole = tl.load(heads + dims, in_use & (dims < HEAD_SIZE), 0.0).to(tl.float32)
    if PAIRS > 0:
        paired = in_use & (pairs < PAIRS)
        low = tl.load(heads + pairs, paired).to(tl.float32)
        high = tl.load(heads + PAIRS + pairs, paired).to(tl.float32)
    if gain is not None:
        shrink = tl.rsqrt(tl.sum(whole * whole, 1, keep_dims=True) / HEAD_SIZE + eps)
        whole *= shrink * tl.load(gain + dims, dims < HEAD_SIZE)
        if PAIRS > 0:
            low *= shrink * tl.load(gain + pairs, pairs < PAIRS)
            high *= shrink * tl.load(gain + PAIRS + pairs, pairs < PAIRS)
    tl.debug_barrier()  # The compiler may have one thread load a value that another overwrites.
    if PAIRS > 0:
        angles = rotations + position.to(tl.int64) * (2 * PAIRS) + pairs
        cos, sin = tl.load(angles, pairs < PAIRS), tl.load(angles + PAIRS, pairs < PAIRS)
        tl.store(target + places + pairs, to_cache((low * cos - high * sin).to(DTYPE), target), paired)
        tl.store(target + places + PAIRS + pairs, to_cache((high * cos + low * sin).to(DTYPE), target), paired)
    if 2 * PAIRS < HEAD_SIZE:
        unpaired = in_use & (dims >= 2 * PAIRS) & (dims < HEAD_SIZE)
        tl.store(target + places + dims, to_cache(whole.to(DTYPE), target), unpaired)
