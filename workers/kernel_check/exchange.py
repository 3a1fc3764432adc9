"""The check of the kernels with which CPU ranks exchange through shared memory. Threads stand in for the ranks."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lockstep.workers.backends.cpu.harness import CpuHarness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.kernel_check.comparison import compare, open_harness, reference_context, tolerance
from lockstep.workers.kernel_check.random_weights import RandomWeights, noise
from lockstep.workers.loading.tensors import Array, Weight
from lockstep.workers.protocol.messages import Placement

_ROWS, _INPUTS, _MOST_RANKS, _VOCAB_SIZE = 5, 40, 3, 301


def check_exchange(context: RankContext) -> float:
    size, width = min(context.placement.world_size, _MOST_RANKS), context.spec.hidden_size
    context = replace(context, spec=replace(context.spec, vocab_size=_VOCAB_SIZE))
    x, matrix = noise(0, size, _ROWS, _INPUTS), noise(1, width, _INPUTS)
    terms, logits = noise(2, size, _ROWS, width), noise(3, _ROWS, _VOCAB_SIZE)
    norm = RandomWeights(context).read("final_norm")

    def run_rank(path: Path, rank: int) -> list[Array]:
        own = replace(context, placement=Placement(rank, size, threads=1))
        with closing(CpuHarness(own)) as harness:
            harness.attach(str(path))
            ops = harness.ops
            weights, gains = ops.load_matrix(Weight(matrix, None)), ops.load_norm(norm)
            return [
                *harness.run(ops.all_reduce, terms[rank]),
                # The product is written straight to the mailbox, and the norm adds up the ranks' terms.
                *harness.run(lambda x: ops.add_norm(ops.all_reduce(ops.linear(x, weights)), None, gains), x[rank]),
                *harness.run(ops.gather_vocab, logits[:, own.shard.vocab]),
            ]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(size) as threads:
        found = list(threads.map(partial(run_rank, Path(folder) / "segment"), range(size)))
    with closing(open_harness(reference_context(context))) as reference:
        add_norm = partial(reference.ops.add_norm, residual=None, norm=reference.ops.load_norm(norm))
        expected = [np.sum(terms, 0), *reference.run(add_norm, np.sum(x, 0) @ matrix.T), logits]
    return max(compare(results, expected, tolerance(context)) for results in found)
