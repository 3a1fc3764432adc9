"""Turns the scheduler's decisions into plans: only what changed, and a digest of what the tables then hold."""

from typing import NamedTuple

import numpy as np

from cluster.engine.sequence import Lease
from workers.block_tables import DIGEST_MASK, index_multipliers, slot_multipliers
from workers.messages import Admission, StepPlan

_CACHE_GROUP = 0
"""Every layer of today's families sees the whole context, so they share one table."""


class Chunk(NamedTuple):
    """One sequence's part in one step."""

    lease: Lease
    start: int
    size: int
    samples: bool


class PlanWriter:
    def __init__(self, epoch: int, slots: int, table_width: int) -> None:
        self._epoch, self._step = epoch, 0
        self._by_slot: list[int] = slot_multipliers(1, slots)[_CACHE_GROUP].tolist()
        self._by_index: list[int] = index_multipliers(table_width).tolist()
        self._digests = [0] * slots
        self._admissions: list[Admission] = []
        self._edits: list[tuple[int, int, int, int]] = []

    def admit(self, lease: Lease) -> None:
        sequence, request = lease.sequence, lease.sequence.request
        score_from = sequence.next_position if sequence.next_position < len(sequence.tokens) else None
        tokens = np.array(sequence.tokens, np.int32)
        self._admissions.append(Admission(lease.slot, tokens, request.prompt_len, request.sampling, score_from))
        self._digests[lease.slot] = 0

    def append_block(self, lease: Lease, block: int) -> None:
        slot, index = lease.slot, len(lease.blocks)
        lease.blocks.append(block)
        self._edits.append((_CACHE_GROUP, slot, index, block))
        self._digests[slot] = (self._digests[slot] + block * self._by_index[index] * self._by_slot[slot]) & DIGEST_MASK

    def write(self, chunks: list[Chunk]) -> StepPlan:
        leases, starts, sizes, samples = zip(*chunks, strict=True)
        slots = [lease.slot for lease in leases]
        plan = StepPlan(
            epoch=self._epoch,
            step=self._step,
            admissions=self._admissions,
            table_edits=np.array(self._edits, np.int32).reshape(-1, 4),
            digest=sum([self._digests[slot] for slot in slots]) & DIGEST_MASK,
            slots=np.array(slots, np.int32),
            starts=np.array(starts, np.int32),
            counts=np.array(sizes, np.int32),
            samples=np.array(samples, np.bool_),
        )
        self._step += 1
        self._admissions, self._edits = [], []
        return plan
