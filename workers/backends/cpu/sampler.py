"""The end of the program that makes logits, which samples from them, and the memory that it reads and fills."""

from functools import partial

import numpy as np

from lockstep.workers.backends.cpu.buffers import Activations
from lockstep.workers.backends.cpu.collectives import LOGIT_ROWS_AT_ONCE
from lockstep.workers.backends.cpu.kernels import sampler
from lockstep.workers.backends.cpu.packing import aligned_zeros
from lockstep.workers.backends.cpu.selection import RowSelection
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import LOGIT_ROW, SAMPLE, LogitRows, Masks, Samples


class Sampler:
    """Records go in and out as bytes, as NumPy is slow to copy them."""

    def __init__(self, context: RankContext, slots: HostSlots, selection: RowSelection, logits: Activations) -> None:
        self._program, count, rows = selection.program, selection.count, selection.rows
        samples = np.zeros(LOGIT_ROWS_AT_ONCE, SAMPLE)
        self._count, self._rows, self._samples = count.data, rows.view(np.uint8).data, samples.view(np.uint8).data
        self._masks = masks = np.zeros((LOGIT_ROWS_AT_ONCE, -(-logits.width // 32)), np.uint32)
        if "sample" not in context.config.kernels:
            self._program.add_python(partial(_sample_by_definition, slots, logits, rows, masks, samples))
            return
        self._program.add(
            sampler.sample,
            *(count, rows, samples, logits.data, logits.stride, logits.width),
            *(slots.params, slots.tokens, slots.tokens.shape[1]),
            aligned_zeros((2 * context.threads, logits.stride), np.float32),
            aligned_zeros((2 * context.threads, logits.stride), np.int32),
            *(masks, masks.shape[1]),
        )

    def sample(self, rows: LogitRows, masks: Masks | None) -> Samples:
        given, samples = rows.tobytes(), bytearray()
        for first in range(0, len(rows), LOGIT_ROWS_AT_ONCE):
            self._count[0] = count = min(LOGIT_ROWS_AT_ONCE, len(rows) - first)
            size = LOGIT_ROW.itemsize
            self._rows[: count * size] = given[first * size : (first + count) * size]
            if masks is not None:
                numbers = rows["masked"][first : first + count]
                self._masks[np.flatnonzero(numbers)] = masks[numbers[numbers > 0] - 1]
            self._program.run()
            samples += self._samples[: count * SAMPLE.itemsize]
        return np.ndarray(len(rows), SAMPLE, samples)


def _sample_by_definition(slots: HostSlots, logits: Activations, rows: LogitRows, masks: Masks, out: Samples) -> None:
    """As for the kernel, `masks` has a row for each of `rows`."""
    import torch

    from lockstep.workers.ops.sampling import sample_rows

    rows = rows[: logits.count[0]].copy()
    rows["masked"] = np.where(rows["masked"], 1 + np.arange(len(rows)), 0)
    out[: len(rows)] = sample_rows(torch.from_numpy(logits.in_use()), rows, slots.params, slots.tokens, masks)
