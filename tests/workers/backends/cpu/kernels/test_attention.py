"""The attention kernels against the formula in float64, at lengths that cross their chunks and bands."""

import numpy as np
import pytest

from workers.backends.cpu.kernels import attention, cache_write
from workers.backends.cpu.native.host import CONVERTS_FLOAT16
from workers.backends.cpu.native.program import Program, Team
from workers.backends.cpu.native.vectors import padded
from workers.block_tables import blocks_for
from workers.cache_layout import first_block_seen
from workers.watch import Watch

LENGTH, SCALE = 600, 0.2
KV_HEAD_OF = np.array([0, 1, 1, 1, 2, 2])
HEADS, KV_HEADS = 6, 3
UNMAPPED = 2**30
"""A block number that cannot be read without a crash."""


def formula(qkv, window, cap):
    queries, keys, values = np.split(qkv.astype(np.float64).swapaxes(0, 1), [HEADS, HEADS + KV_HEADS])
    scores = SCALE * queries @ keys[KV_HEAD_OF].swapaxes(1, 2)
    age = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * ((age >= 0) & (age < window))
    return (weights @ values[KV_HEAD_OF] / weights.sum(2, keepdims=True)).swapaxes(0, 1)


def run_kernels(qkv, steps, threads, block_size, window, cap, dtype):
    """Compute so many tokens at each step, over a cache of NaN, with no blocks behind the window."""
    head_size, blocks = qkv.shape[2], blocks_for(LENGTH, block_size)
    table = np.random.default_rng(0).permutation(blocks).astype(np.int32)
    cache = np.full((2, blocks + 1, KV_HEADS * head_size * block_size), np.nan, dtype)
    cache = cache.view(np.uint16) if dtype == np.float16 else cache
    layer = np.array([(HEADS, KV_HEADS, head_size, block_size, blocks, window, SCALE, cap)], attention.LAYER)
    x, out = np.full((2, LENGTH, padded(qkv[0].size)), np.nan, np.float32)
    x[:, : qkv[0].size] = qkv.reshape(LENGTH, -1)
    scratch = np.full((threads, *attention.scratch_shape(head_size)), np.nan, np.float32)
    lists, claims = np.zeros((threads, attention.LIST_WORDS), np.int64), np.zeros(1, np.int64)
    slots, positions = np.zeros(LENGTH, np.int32), np.arange(LENGTH, dtype=np.int32)
    team, start = Team(threads, Watch(), 60), 0
    for count in steps:
        table[: first_block_seen(start, window, block_size)] = UNMAPPED
        program, source = Program(team), (*cache, x[start:], x.shape[1])
        program.add(cache_write.write_cache, np.array([count]), slots, positions[start:], table, layer, *source, claims)
        program.add(
            attention.attend,
            *(np.array([1]), np.array([0, start, count], np.int32), table, layer),
            *(np.searchsorted(KV_HEAD_OF, range(KV_HEADS + 1)), *source, out[start:], out.shape[1]),
            *(scratch, *scratch.shape[1:], lists, claims),
        )
        program.run()
        start += count
    team.close()
    return out[:, : HEADS * head_size].reshape(LENGTH, HEADS, head_size)


@pytest.mark.parametrize(
    ("head_size", "block_size", "window", "cap", "dtype"),
    [
        (64, 16, LENGTH, 0, np.float16),
        (80, 21, 300, 0, np.float32),
        (10, 1, 37, 2, np.float16),
        (136, 300, 256, 0, np.float16),
        (32, 7, 1, 0, np.float32),
        (24, 32, LENGTH, 5, np.float32),
    ],
)
def test_attention_follows_the_formula_with_the_same_bits_in_any_steps(head_size, block_size, window, cap, dtype):
    shape = (LENGTH, HEADS + 2 * KV_HEADS, head_size)
    qkv = np.random.default_rng(head_size).normal(0, 1.5, shape).astype(np.float16)
    settings = (block_size, window, cap, dtype if CONVERTS_FLOAT16 else np.float32)
    whole = run_kernels(qkv, [LENGTH], 1, *settings)
    np.testing.assert_allclose(whole, formula(qkv, window, cap), atol=5e-5)
    np.testing.assert_array_equal(run_kernels(qkv, [1, 2, 250, 1, 1, 1, 1, 40, 213, 5, 84, 1], 2, *settings), whole)
