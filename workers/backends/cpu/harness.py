"""The CPU back end's `Harness`. Each call records a program and runs it once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from lockstep.workers.backends.cpu.backend import CpuBackend
from lockstep.workers.backends.cpu.buffers import Activations
from lockstep.workers.backends.cpu.collectives import SharedMemoryExchange
from lockstep.workers.backends.cpu.native.program import Program, Team
from lockstep.workers.backends.cpu.ops import CpuOps
from lockstep.workers.backends.cpu.sampler import Sampler
from lockstep.workers.backends.cpu.selection import RowSelection
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import Batch, LogitRows, Masks, Samples
from lockstep.workers.weights import Array


class CpuHarness(HostSlots):
    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._context = context
        self.ops = CpuOps(context, self)
        self._team = Team(context.threads, context.watch, context.config.collective_timeout_s)

    def attach(self, path: str) -> None:
        """Exchange with the harnesses of the other ranks, which attach to the same file."""
        collective = CpuBackend.attach(self._context, path)
        self.ops.exchange = SharedMemoryExchange(collective, self._context.placement.rank, self._team)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_step(self, batch: Batch) -> None:
        self.ops.batch.fill(batch, self.tokens)

    def run(self, operation: Callable[..., Any], *inputs: Array) -> list[Array]:
        self.ops.record(Program(self._team))
        held = [self._hold(each) for each in inputs]  # The pool would hand out the memory of one that is let go.
        results = operation(*held)
        self.ops.program.run()
        return [each.in_use().copy() for each in (results if isinstance(results, tuple) else [results])]

    def sample(self, logits: Array, rows: LogitRows, masks: Masks | None) -> Samples:
        selection = RowSelection(Program(self._team), self.ops.pool)
        return Sampler(self._context, self, selection, selection.select(self._hold(logits))).sample(rows, masks)

    def close(self) -> None:
        self._team.close()

    def _hold(self, x: Array) -> Activations:
        held = self.ops.pool.take(len(x), x.shape[1], np.array([len(x)]))
        held.in_use()[:] = x
        return held
