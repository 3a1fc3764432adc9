"""The check of the kernels with which CPU ranks exchange through shared memory. Threads stand in for the ranks."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.workers.backends.cpu.harness import CpuHarness
from lockstep.workers.backends.harness import Harness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.kernel_check.comparison import compare, open_harness, reference_context, tolerance
from lockstep.workers.kernel_check.random_weights import noise, traced_calls
from lockstep.workers.ops.linear import linear
from lockstep.workers.ops.norm import add_norm
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.specs.sharding import plan_shards, split_vocabulary
from lockstep.workers.weights import Array, Weight

_ROWS, _INPUTS, _MOST_RANKS, _VOCAB_SIZE = 5, 40, 3, 301


def check_exchange(context: RankContext) -> float:
    size, width = min(context.placement.world_size, _MOST_RANKS), context.spec.hidden_size
    context = replace(context, spec=replace(context.spec, vocab_size=_VOCAB_SIZE))
    x, matrix = noise(0, size, _ROWS, _INPUTS), noise(1, width, _INPUTS)
    terms, logits = noise(2, size, _ROWS, width), noise(3, _ROWS, _VOCAB_SIZE)
    vocabulary = [split_vocabulary(context.spec, shard).part for shard in plan_shards(context.spec, size)]

    def run_rank(path: Path, rank: int) -> list[Array]:
        own = replace(context, placement=Placement(rank, size, threads=1))
        with closing(CpuHarness(own)) as harness:
            harness.attach(str(path))
            ops, norm = harness.ops, _final_norm(harness, context)
            weights = ops.load_matrix(Weight(matrix, None), linear)
            return [
                *harness.run(ops.all_reduce, terms[rank]),
                # The product is written straight to the mailbox, and the norm adds up the ranks' terms.
                *harness.run(lambda x: norm(ops.all_reduce(ops.run(linear, x, weights))), x[rank]),
                *harness.run(lambda x: ops.gather_columns(x, list(map(len, vocabulary))), logits[:, vocabulary[rank]]),
            ]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(size) as threads:
        found = list(threads.map(partial(run_rank, Path(folder) / "segment"), range(size)))
    with closing(open_harness(reference_context(context))) as reference:
        expected = [np.sum(terms, 0), *reference.run(_final_norm(reference, context), np.sum(x, 0) @ matrix.T), logits]
    return max(compare(results, expected, tolerance(context)) for results in found)


def _final_norm(harness: Harness, context: RankContext) -> Callable[[Any], Any]:
    norm = traced_calls(harness, context, add_norm)[-1].arguments[2]
    return lambda x: harness.ops.run(add_norm, x, None, norm)
