"""The CUDA back end's `Harness`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cuda.device import open_device
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.sampler import Sampler
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step_writer import StepWriter
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.harness import run_in_torch
from lockstep.workers.batch import Batch, LogitRows, Masks, Samples
from lockstep.workers.ops.tensors import to_torch
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.specs.sharding import vocab_widths
from lockstep.workers.weights import Array


class CudaHarness:
    def __init__(self, context: RankContext) -> None:
        self._config, self._vocab_widths = context.config, vocab_widths(context.spec, context.shard)
        self._device = device = open_device(context)
        with device.running():
            self._uploader = Uploader(device)
            self._slots = DeviceSlots(context, device.name, self._uploader)
            self.ops = CudaOps(context, self._slots, device)
            self._writer = StepWriter(context.config.max_num_batched_tokens, self._uploader, self.ops)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._slots.tokens.cpu().numpy()

    def running(self) -> AbstractContextManager[None]:
        return self._device.running()

    def admit(self, admission: Admission) -> None:
        self._slots.admit(admission)

    def edit_tables(self, edits: NDArray[np.int32]) -> None:
        self._slots.edit_tables(edits)

    def begin_step(self, batch: Batch) -> None:
        self._writer.write(batch)

    def run(self, operation: Callable[..., Any], *inputs: Array) -> list[Array]:
        return run_in_torch(operation, inputs, self._device.name, self.ops.dtype)

    def sample(self, logits: Array, rows: LogitRows, masks: Masks | None) -> Samples:
        sampler = Sampler(self._config, self._device, self._uploader, self._slots)
        whole = to_torch(logits, self._device.name, self.ops.dtype)
        return sampler.sample(whole, rows, masks, partial(Logits.split, widths=self._vocab_widths)).wait()

    def close(self) -> None:
        """Its tensors go with it."""
