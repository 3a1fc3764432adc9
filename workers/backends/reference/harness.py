"""The reference back end's `Harness`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.backend import open_torch_device
from lockstep.workers.backends.reference.ops import ReferenceOps
from lockstep.workers.batch import Batch, LogitRows, Masks, Samples
from lockstep.workers.ops.sampling import sample_rows
from lockstep.workers.ops.tensors import to_torch
from lockstep.workers.weights import Array


def run_in_torch(
    operation: Callable[..., Any], inputs: Sequence[Array], device: torch.device, dtype: torch.dtype
) -> list[Array]:
    results = operation(*(to_torch(each, device, dtype) for each in inputs))
    return [each.float().cpu().numpy() for each in (results if isinstance(results, tuple) else [results])]


class ReferenceHarness(HostSlots):
    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self.ops = ReferenceOps(context, self, open_torch_device(context))

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_step(self, batch: Batch) -> None:
        self.ops.batch = batch

    def run(self, operation: Callable[..., Any], *inputs: Array) -> list[Array]:
        return run_in_torch(operation, inputs, self.ops.device, self.ops.dtype)

    def sample(self, logits: Array, rows: LogitRows, masks: Masks | None) -> Samples:
        return sample_rows(torch.from_numpy(logits[rows["row"]]), rows, self.params, self.tokens, masks)

    def close(self) -> None:
        """Its tensors go with it."""
