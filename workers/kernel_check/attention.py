"""The case for attention: prefills, chunks and decodes on scattered blocks. Each step reads what the last wrote."""

from dataclasses import replace
from functools import partial

import numpy as np

from lockstep.workers.backends.harness import Harness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import Batch
from lockstep.workers.kernel_check.random_weights import RandomWeights, noise
from lockstep.workers.kernel_check.sizes import prompt_length
from lockstep.workers.loading.tensors import Array
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission

_PROMPT, _LONG, _SHORT, _CHUNKED = range(4)
"""Slots."""


def with_each_kind_of_layer(context: RankContext) -> RankContext:
    """Keep one layer for each window."""
    windows = tuple(dict.fromkeys(context.spec.windows))
    return replace(context, spec=replace(context.spec, num_layers=len(windows) or 1, windows=windows, mixture=None))


def attend(harness: Harness, context: RankContext) -> list[Array]:
    spec, shard, config, ops = context.spec, context.shard, context.config, harness.ops
    prompt, far = prompt_length(config), (config.max_model_len - 2) // config.block_size * config.block_size
    chunk = prompt // 8 + 2
    steps = [
        {_PROMPT: (0, prompt), _SHORT: (0, 1), _CHUNKED: (0, chunk)},
        {_PROMPT: (prompt, 1), _LONG: (far, 1), _SHORT: (1, 6), _CHUNKED: (chunk, 2 * chunk)},
        {_CHUNKED: (3 * chunk, 1), _PROMPT: (prompt + 1, 1), _LONG: (far + 1, 1), _SHORT: (7, 1)},
    ]
    _lay_out_blocks(harness, context, prompt, far)
    width, norms = (len(shard.heads) + 2 * len(shard.kv_heads)) * spec.head_size, None
    if spec.head_norms:
        norms = tuple(ops.load_norm(RandomWeights(context).read(role)) for role in ("query_norm", "key_norm"))
    bias = ops.load_qkv_bias(noise(0, width, deviation=0.5), 0) if spec.has_key_bias else None
    results = []
    for number, step in enumerate(steps):
        starts, counts = np.array(list(step.values()), np.int32).T
        harness.begin_step(Batch(np.array(list(step), np.int32), starts, counts))
        for layer in range(spec.num_layers):
            operation = partial(ops.attend, layer=layer, head_norms=norms, bias=bias)
            results += harness.run(operation, noise(number + 3 * layer, int(counts.sum()), width, deviation=1.2))
    return results


def _lay_out_blocks(harness: Harness, context: RankContext, prompt: int, far: int) -> None:
    """The long sequence's first `far` positions are the prompt's blocks over and over, so they cost no prefill."""
    size, length = context.config.block_size, context.config.max_model_len
    groups, own = len(context.spec.cache.windows), blocks_for(prompt + 8, size)
    blocks = 1 + np.random.default_rng(0).permutation(groups * 4 * own).reshape(groups, 4, own)
    harness.allocate_cache(1 + blocks.size)
    for slot in range(4):
        tokens = np.zeros(length if slot == _LONG else 1, np.int32)
        harness.admit(Admission(slot, tokens, len(tokens), SamplingParams(), None))
        for group in range(groups):
            table = blocks[group, slot].tolist()
            if slot == _LONG:
                table = [*np.resize(blocks[group, _PROMPT, : prompt // size], far // size), *table]
            edits = [(group, slot, index, block) for index, block in enumerate(table[: context.table_width])]
            harness.edit_tables(np.array(edits, np.int32))
