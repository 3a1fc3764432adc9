"""The CUDA back end's `Harness`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.workers.backends.cuda.device import open_device
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.sampler import Sampler
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import pack
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.harness import run_in_torch
from lockstep.workers.batch import Batch, LogitRows, Masks, Samples
from lockstep.workers.ops.tensors import to_torch
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.weights import Array


class CudaHarness:
    def __init__(self, context: RankContext) -> None:
        self._config = context.config
        self._device = device = open_device(context)
        with device.running():
            self._uploader = Uploader(device)
            self._slots = DeviceSlots(context, device.name, self._uploader)
            self.ops = CudaOps(context, self._slots, device)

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
        self.ops.batch = batch
        words, layout = pack(batch, self.ops.plan)
        self.ops.step = layout.view(self._uploader.upload(words, torch.int32))

    def run(self, operation: Callable[..., Any], *inputs: Array) -> list[Array]:
        return run_in_torch(operation, inputs, self._device.name, self.ops.dtype)

    def sample(self, logits: Array, rows: LogitRows, masks: Masks | None) -> Samples:
        sampler = Sampler(self._config, self._device, self._uploader, self._slots)
        return sampler.sample(to_torch(logits, self._device.name, self.ops.dtype), rows, masks, lambda x: x).wait()

    def close(self) -> None:
        """Its tensors go with it."""
