"""The CPU back end, as the runner drives it: two programs, recorded when an epoch starts."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from workers.backends.cpu.buffers import Activations
from workers.backends.cpu.collectives import (
    LOGIT_ROWS_AT_ONCE,
    Exchange,
    GlooExchange,
    SharedMemoryExchange,
    mailbox_floats,
)
from workers.backends.cpu.kernels import rowwise, sampler
from workers.backends.cpu.native.program import Program, Team
from workers.backends.cpu.ops import CpuOps
from workers.backends.cpu.packing import aligned_zeros
from workers.backends.host_slots import HostSlots
from workers.backends.interface import RankContext, ReadyPicks
from workers.batch import LOGIT_ROW, PICK, Batch, LogitRows, Masks
from workers.collectives.interface import Collective
from workers.collectives.shared_memory import SharedMemoryCollective, new_segment_path
from workers.loading.shard_reader import DummyWeights
from workers.loading.tensors import WeightSource
from workers.models.decoder import Decoder

if TYPE_CHECKING:
    from workers.collectives.distributed import DistributedCollective


class CpuBackend(HostSlots):
    device = "cpu"

    def __init__(self, context: RankContext, weights: WeightSource) -> None:
        super().__init__(context)
        self._context = context
        self.ops = CpuOps(context, self.tables.array)
        self._model = Decoder(context.spec, weights, self.ops)
        self.weight_bytes = self.ops.weight_bytes
        self._team = Team(context.threads, context.watch, context.config.collective_timeout_s)
        self._row_count = np.zeros(1, np.int64)
        self._rows = np.zeros(LOGIT_ROWS_AT_ONCE, LOGIT_ROW)
        self._wanted = np.zeros(LOGIT_ROWS_AT_ONCE, np.int64)
        self._picks = np.zeros(LOGIT_ROWS_AT_ONCE, PICK)
        self._masks = np.zeros((LOGIT_ROWS_AT_ONCE, -(-context.spec.vocab_size // 32)), np.uint32)
        self.leave()

    @classmethod
    def warm(cls, context: RankContext) -> None:
        """Record the programs of a toy with the model's types, which brings in every kernel it will use."""
        toy = replace(context, spec=context.spec.miniature())
        backend = cls(toy, DummyWeights(toy.spec, toy.shard))
        backend.join(cls.attach(toy, new_segment_path()), num_blocks=1)
        backend.close()

    @staticmethod
    def attach(context: RankContext, path: str) -> SharedMemoryCollective:
        return SharedMemoryCollective(
            path=path,
            rank=context.placement.rank,
            world_size=context.placement.world_size,
            mailbox_floats=mailbox_floats(context),
            watch=context.watch,
            timeout_s=context.config.collective_timeout_s,
        )

    def kv_blocks_room(self) -> int:
        return self._context.blocks_in(self._context.host_cache_bytes(), self.ops.cache.itemsize)

    def join(self, collective: Collective | None, num_blocks: int) -> None:
        self.ops.allocate_cache(num_blocks)
        self.ops.exchange = self._exchange(collective)
        self.ops.program = self._forward = Program(self._team)
        hidden = self._model.forward()
        self.ops.program = self._pick = Program(self._team)
        self._record_pick(hidden)

    def leave(self) -> None:
        self.ops.exchange = None
        self.ops.program = self._forward = self._pick = Program(self._team)

    def close(self) -> None:
        self._team.close()

    def forward(self, batch: Batch) -> None:
        self.ops.batch.fill(batch, self.tokens)
        self._forward.run()

    def pick(self, rows: LogitRows, masks: Masks | None = None) -> ReadyPicks:
        picks = np.empty(len(rows), PICK)
        for first in range(0, len(rows), LOGIT_ROWS_AT_ONCE):
            some = rows[first : first + LOGIT_ROWS_AT_ONCE]
            self._row_count[0] = count = len(some)
            self._rows[:count], self._wanted[:count] = some, some["row"]
            if masks is not None:
                masked = np.flatnonzero(some["masked"])
                self._masks[masked] = masks[some["masked"][masked] - 1]
            self._pick.run()
            picks[first : first + count] = self._picks[:count]
        return ReadyPicks(picks)

    def _exchange(self, collective: Collective | None) -> Exchange | None:
        if isinstance(collective, SharedMemoryCollective):
            return SharedMemoryExchange(collective, self._context.placement.rank, self._team)
        return None if collective is None else GlooExchange(cast("DistributedCollective", collective))

    def _record_pick(self, hidden: Activations) -> None:
        count, threads = self._row_count, self._team.threads
        chosen = self.ops.pool.take(LOGIT_ROWS_AT_ONCE, hidden.width, count)
        self._pick.add(rowwise.select_rows, count, self._wanted, hidden.width, hidden.stride, hidden.data, chosen.data)
        logits = self._model.logits(chosen)
        self._pick.add(
            sampler.pick,
            *(count, self._rows, self._picks, logits.data, logits.stride, logits.width),
            *(self.params, self.tokens, self.tokens.shape[1]),
            aligned_zeros((2 * threads, logits.stride), np.float32),
            aligned_zeros((threads, logits.stride), np.int32),
            *(self._masks, self._masks.shape[1]),
        )
