"""The CPU back end, as the runner drives it: two programs, recorded when an epoch starts."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.buffers import Activations
from lockstep.workers.backends.cpu.collectives import (
    Exchange,
    GlooExchange,
    SharedMemoryExchange,
    mailbox_floats,
)
from lockstep.workers.backends.cpu.digester import Digester
from lockstep.workers.backends.cpu.native.program import Program, Team
from lockstep.workers.backends.cpu.ops import CpuOps
from lockstep.workers.backends.cpu.sampler import Sampler
from lockstep.workers.backends.cpu.selection import RowSelection
from lockstep.workers.backends.cpu.tensor_sum import sum_tensor
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext, ReadySamples
from lockstep.workers.batch import SAMPLE, Batch, LogitRows, Masks
from lockstep.workers.collectives.interface import Collective
from lockstep.workers.collectives.shared_memory import SharedMemoryCollective, new_segment_path
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.ops.lora import LoraPair, MatrixName
from lockstep.workers.ops.pooling import pool_rows
from lockstep.workers.weights import WeightSource

if TYPE_CHECKING:
    from lockstep.workers.collectives.distributed import DistributedCollective

_NO_SAMPLES = ReadySamples(np.zeros(0, SAMPLE))


class CpuBackend(HostSlots):
    device = "cpu"
    _sampler: Sampler | None

    def __init__(self, context: RankContext, weights: WeightSource) -> None:
        super().__init__(context)
        self._context = context
        self.ops = CpuOps(context, self)
        self._images = context.load_images(weights, self.ops, self.first_rotation_rows)
        self.model = context.load_decoder(weights, self.ops)
        self.weight_bytes = self.ops.weight_bytes
        self._team = Team(context.threads, context.watch, context.config.collective_timeout_s)
        self._digester = Digester(self.tables)
        self.leave()

    @classmethod
    def warm(cls, context: RankContext) -> None:
        """Record the programs of a toy with the model's types, which brings in every kernel it will use."""
        toy = replace(context, spec=context.spec.miniature(context.shard))
        backend = cls(toy, DummyWeights(toy.spec, toy.shard, own_mode(toy.spec, toy.config.quantization)))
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

    def describe_paths(self) -> list[str]:
        return [f"matrix products use {path}" for path in sorted(self.ops.matrices.paths)]

    def kv_blocks_room(self) -> int:
        return self._context.blocks_in(self._context.host_cache_bytes())

    def join(self, collective: Collective | None, num_blocks: int, *, is_awaited: bool = False) -> None:
        self.ops.allocate_caches(num_blocks)
        self.ops.exchange = self._exchange(collective)
        self._forward, selection = Program(self._team), RowSelection(Program(self._team), self.ops.pool)
        if self._context.spec.pooling or not self._context.spec.is_last_stage:
            self.ops.record(self._forward)
            self._hidden = cast(Activations, self.model.forward())
            return
        self.ops.record(self._forward, selection)
        with self.ops.on_all_rows() if self._context.config.keeps_hidden else nullcontext():
            hidden = self.model.forward()
        self._hidden, logits = cast(Activations, hidden), cast(Activations, self.model.logits(hidden))
        self._sampler = Sampler(self._context, self, selection, logits)

    def leave(self) -> None:
        self.ops.exchange = self._sampler = None
        self._forward = Program(self._team)
        self.ops.record(self._forward)

    def close(self) -> None:
        self._team.close()

    def write_adapter(self, slot: int, pairs: Iterable[tuple[MatrixName, LoraPair]]) -> None:
        self.ops.write_adapter(slot, pairs)

    def chores(self) -> Iterable[None]:
        return self.ops.blocks.back_next_blocks() if self.ops.blocks.words.size else ()

    def edit_tables(self, edits: NDArray[np.int32]) -> None:
        super().edit_tables(edits)
        self.ops.blocks.prepare(edits)

    def digest_tables(self, slots: NDArray[np.int32], width: int) -> int:
        return self._digester.digest(slots, width)

    def forward(self, batch: Batch) -> None:
        self.ops.batch.fill(batch, self.tokens)
        if self._images and batch.images:
            with self._images.step(batch, partial(sum_tensor, self._context, self._team, self.ops.exchange)):
                self._forward.run()
        else:
            self._forward.run()

    def hidden(self) -> NDArray[np.float32]:
        return self._hidden.in_use()

    def sample(self, rows: LogitRows, masks: Masks | None = None) -> ReadySamples:
        if not len(rows):
            return _NO_SAMPLES
        assert self._sampler is not None
        return ReadySamples(self._sampler.sample(rows, masks))

    def pool(self, counts: NDArray[np.int32]) -> ReadySamples:
        assert self._context.spec.pooling is not None
        return ReadySamples(pool_rows(self._hidden.in_use(), counts, self._context.spec.pooling.method))

    def _exchange(self, collective: Collective | None) -> Exchange | None:
        if isinstance(collective, SharedMemoryCollective):
            return SharedMemoryExchange(collective, self._context.placement.rank, self._team)
        return None if collective is None else GlooExchange(cast("DistributedCollective", collective))
