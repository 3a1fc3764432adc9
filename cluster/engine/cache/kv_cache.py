"""Which blocks each running sequence holds: taken from the prefix cache, grown, and let go behind a window."""

from collections.abc import Iterable

from lockstep.cluster.engine.cache.block_pool import BlockPool
from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.plan_writer import PlanWriter
from lockstep.cluster.engine.sequence import RunningSequence, Sequence
from lockstep.workers.protocol.block_tables import NULL_BLOCK, blocks_for
from lockstep.workers.protocol.cache_layout import BlockDemand, Windows, first_block_seen

_WORTH_WAITING_TOKENS = 64
"""A shared prefix that is shorter than this costs less to compute twice than to wait for."""


class KvCache:
    """Every change to a lease's tables goes through here, and on to the writer."""

    def __init__(self, config: EngineConfig, num_blocks: int, windows: Windows, writer: PlanWriter) -> None:
        self.pool = BlockPool(num_blocks)
        self.demand = BlockDemand(windows, config.block_size, config.max_num_batched_tokens)
        self._caching, self._block_size = config.enable_prefix_caching, config.block_size
        self._windows, self._writer = windows, writer

    def find(self, sequence: Sequence) -> list[list[int]]:
        """Return tables for the longest cached start of `sequence` that every group can go on from."""
        count, groups = self._reusable(sequence), range(len(self._windows))
        for group in groups:
            if self._windows[group] is None:
                count = len(self.pool.find_prefix(self._key(sequence, group, index) for index in range(count)))
        while count and (gap := self._last_gap(sequence, count)) is not None:
            count = gap
        firsts = [first_block_seen(count * self._block_size, window, self._block_size) for window in self._windows]
        return [
            [NULL_BLOCK] * first + self.pool.find_prefix(self._key(sequence, group, i) for i in range(first, count))
            for group, first in enumerate(firsts)
        ]

    def leader_of(
        self, sequence: Sequence, found: int, leases: Iterable[RunningSequence]
    ) -> tuple[RunningSequence, int] | None:
        """Return one of `leases` that will cache what follows the `found` blocks of `sequence`, and up to where."""
        size = self._block_size
        first = max(found, blocks_for(_WORTH_WAITING_TOKENS, size) - 1)
        for lease in leases:
            end = min(self._reusable(sequence), (len(lease.sequence.tokens) - 1) // size)
            shared = first
            while shared < end and lease.sequence.block_hash(shared, size) == sequence.block_hash(shared, size):
                shared += 1
            if shared > max(first, lease.settled):
                return lease, shared
        return None

    def blocks_to_start(self, sequence: Sequence, tables: list[list[int]]) -> int:
        """Count what computing all its known tokens would take out of the pool, given what `find` returned."""
        found = _held(tables)
        return self.demand.blocks(len(sequence.tokens)) - len(found) + self.pool.count_unheld(found)

    def blocks_to_catch_up(self, lease: RunningSequence) -> int:
        return max(0, self.demand.blocks(lease.known) - len(_held(lease.tables)))

    def blocks_to_reach(self, lease: RunningSequence, tokens: int) -> int:
        return blocks_for(tokens - lease.room, self._block_size) * len(lease.tables)

    def start(self, lease: RunningSequence) -> None:
        """Take hold of the blocks that `find` gave."""
        lease.settled = len(lease.tables[0])
        lease.planned = lease.reused = lease.room = lease.settled * self._block_size
        for group, table in enumerate(lease.tables):
            for index, block in enumerate(table):
                if block != NULL_BLOCK:
                    self.pool.share(block)
                    self._writer.edit(group, lease.slot, index, NULL_BLOCK, block)

    def grow(self, lease: RunningSequence) -> None:
        while lease.room < lease.planned:
            lease.room += self._block_size
            for group, table in enumerate(lease.tables):
                table.append(self.pool.allocate())
                self._writer.edit(group, lease.slot, len(table) - 1, NULL_BLOCK, table[-1])

    def trim(self, lease: RunningSequence) -> None:
        """Give back the blocks that only wrong guesses were in."""
        while lease.room - self._block_size >= lease.planned:
            lease.room -= self._block_size
            for group, table in enumerate(lease.tables):
                self._drop(lease, group, len(table) - 1)
                table.pop()

    def settle(self, lease: RunningSequence, computed: int) -> None:
        """Offer newly full blocks to the prefix cache, and let go of those that no later token sees."""
        full = computed // self._block_size
        for group, (table, window) in enumerate(zip(lease.tables, self._windows, strict=True)):
            for index in range(lease.settled, full) if self._caching else ():
                self.pool.publish(table[index], self._key(lease.sequence, group, index))
            first = end = first_block_seen(computed, window, self._block_size)
            while first and table[first - 1] != NULL_BLOCK:
                first -= 1
            for index in range(first, end):
                self._drop(lease, group, index)
        lease.settled = full

    def release(self, lease: RunningSequence) -> None:
        """A prefix is of use only in every group at once, so their blocks of one index go together."""
        self.pool.release(_held(zip(*lease.tables, strict=True)))

    def _drop(self, lease: RunningSequence, group: int, index: int) -> None:
        block, lease.tables[group][index] = lease.tables[group][index], NULL_BLOCK
        self.pool.release([block])
        self._writer.edit(group, lease.slot, index, block, NULL_BLOCK)

    def _reusable(self, sequence: Sequence) -> int:
        """The token before the next one to report must be computed again, for its logits."""
        return (sequence.next_position - 1) // self._block_size if self._caching else 0

    def _last_gap(self, sequence: Sequence, count: int) -> int | None:
        """Return the index of a block that a window lacks after `count` blocks: no longer start can do without it."""
        for group, window in enumerate(self._windows):
            if window is not None:
                first = first_block_seen(count * self._block_size, window, self._block_size)
                for index in reversed(range(first, count)):
                    if not self.pool.has(self._key(sequence, group, index)):
                        return index
        return None

    def _key(self, sequence: Sequence, group: int, index: int) -> bytes:
        return sequence.block_hash(index, self._block_size) + group.to_bytes(2)


def _held(tables: Iterable[Iterable[int]]) -> list[int]:
    return [block for table in tables for block in table if block != NULL_BLOCK]
