"""The program that finishes the rows that need logits and samples from them, and the memory that it reads and fills."""

from collections.abc import Callable, Sequence

import numpy as np

from lockstep.workers.backends.cpu.buffers import Activations
from lockstep.workers.backends.cpu.collectives import LOGIT_ROWS_AT_ONCE
from lockstep.workers.backends.cpu.kernels import rowwise, sampler
from lockstep.workers.backends.cpu.ops import CpuOps
from lockstep.workers.backends.cpu.packing import aligned_zeros
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.batch import LOGIT_ROW, SAMPLE, LogitRows, Masks, Samples


class Sampler:
    """It records into the program of `ops`. Records go in and out as bytes, as NumPy is slow to copy them."""

    def __init__(
        self,
        ops: CpuOps,
        slots: HostSlots,
        threads: int,
        unfinished: Sequence[Activations],
        logits_of: Callable[..., Activations],
    ) -> None:
        self._program = program = ops.program
        count, rows, samples = (
            np.zeros(1, np.int64),
            *(np.zeros(LOGIT_ROWS_AT_ONCE, kind) for kind in (LOGIT_ROW, SAMPLE)),
        )
        self._count, self._rows, self._samples = count.data, rows.view(np.uint8).data, samples.view(np.uint8).data
        chosen = [ops.pool.take(LOGIT_ROWS_AT_ONCE, x.width, count) for x in unfinished]
        for x, out in zip(unfinished, chosen, strict=True):
            program.add(rowwise.select_rows, count, rows, x.width, x.stride, x.data, out.data)
        logits = logits_of(*chosen)
        self._masks = np.zeros((LOGIT_ROWS_AT_ONCE, -(-logits.width // 32)), np.uint32)
        program.add(
            sampler.sample,
            *(count, rows, samples, logits.data, logits.stride, logits.width),
            *(slots.params, slots.tokens, slots.tokens.shape[1]),
            aligned_zeros((2 * threads, logits.stride), np.float32),
            aligned_zeros((2 * threads, logits.stride), np.int32),
            *(self._masks, self._masks.shape[1]),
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
