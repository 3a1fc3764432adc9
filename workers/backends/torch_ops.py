"""What the back ends whose rows are torch tensors have in common."""

from abc import abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import Batch
from lockstep.workers.ops.interface import AnyOperation, GivenRows, Ops, Storage
from lockstep.workers.ops.operation import StepState
from lockstep.workers.ops.tensors import TorchStorage
from lockstep.workers.planning.precision import cache_format, compute_dtype_name


class Peers(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor: ...

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor: ...


class TorchOps(Ops):
    batch: Batch
    peers: Peers | None = None

    def __init__(self, context: RankContext, device: torch.device) -> None:
        super().__init__(context.config.kernels, cache_format(context.spec, context.config), context.memory)
        self._context, self.device = context, device
        self.dtype: torch.dtype = getattr(torch, compute_dtype_name(context.spec, context.config))
        self._plain = TorchStorage(device, self.dtype)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.peers is None else self.peers.all_reduce(x)

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        return x if self.peers is None else self.peers.gather_columns(x, widths)

    def given_rows(self, width: int) -> GivenRows:
        """The model gets a copy, as a graph may be captured between the filling and the pass."""
        values = torch.zeros((self._context.config.max_num_batched_tokens, width), dtype=self.dtype, device=self.device)
        return GivenRows(values, lambda: values[: self._count_rows()].clone())

    def storage(self, operation: AnyOperation) -> Storage:
        return self._plain

    def _run_definition(self, operation: AnyOperation, arguments: tuple[Any, ...]) -> Any:
        self._context.watch.advance()
        return operation.definition(*([self._step_state()] if operation.reads_step else []), *arguments)

    def _count_rows(self) -> int:
        return len(self.batch.positions)

    @abstractmethod
    def _step_state(self) -> StepState: ...
