"""Which blocks each running sequence holds: taken from the prefix cache, grown, committed and freed."""

from collections.abc import Iterable

from lockstep.cluster.engine.cache.block_pool import BlockPool
from lockstep.cluster.engine.cache.kept import Bookmarks, KeptCache, Prefix
from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.plan_writer import PlanWriter
from lockstep.cluster.engine.running import Batch, BlockAllocation, RunningSequence
from lockstep.cluster.engine.sequence import Sequence
from lockstep.workers.protocol.block_tables import NULL_BLOCK, blocks_for
from lockstep.workers.protocol.cache_layout import BlockDemand

_WORTH_WAITING_TOKENS = 64
"""A shared prefix that is shorter than this costs less to compute twice than to wait for."""


class KvCache:
    """One epoch's. Every change to a sequence's tables goes through here, and on to the writer."""

    def __init__(self, config: EngineConfig, epoch: int, offered: EpochConfig, kept: KeptCache | None = None) -> None:
        self._kinds, self._rope_switch = offered.cache_kinds, offered.rope_switch
        self._caching, self._block_size = config.enable_prefix_caching, config.block_size
        self._demand = BlockDemand(self._kinds, config.block_size, config.max_num_batched_tokens)
        self._filling: dict[RunningSequence, None] = {}
        """Running sequences whose known blocks have yet to reach the prefix cache."""
        width = blocks_for(config.max_model_len, config.block_size)
        self.writer = PlanWriter(epoch, config.max_num_seqs, width, len(self._kinds) + (offered.states is not None))
        self.pool = kept.blocks if kept else BlockPool(offered.num_blocks)
        self._bookmarks = kept.bookmarks if kept else Bookmarks(self.pool)
        self.context = self._demand.context(offered.num_blocks, config.max_model_len)
        """No sequence is taken past this many tokens."""
        self.can_rewind = self.takes_drafts = all(kind.can_rewind for kind in self._kinds)
        self._keeps_all_blocks = all(kind.keeps_all_blocks for kind in self._kinds)

    def prepare(self, sequence: Sequence) -> None:
        """Choose its RoPE factors by its length, as the ranks will when it starts. It must not be running."""
        if self._rope_switch is not None and len(sequence.tokens) > self._rope_switch:
            sequence.use_long_rope()

    def reach(self, sequence: Sequence) -> int:
        """Return the length at which it must stop. If that is short of `context`, it goes on from an empty cache."""
        if self._rope_switch is None or sequence.long_rope:
            return self.context
        return min(self.context, self._rope_switch + 1)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """Return the longest cached start of `sequence` that every group can go on from."""
        if (bookmarked := self._bookmarks.find(sequence)) is not None:
            return bookmarked
        count = self._blocks_cached(sequence)
        while count and (gap := self._last_gap(sequence, count)) is not None:
            count = gap
        firsts = [kind.first_block_needed(count * self._block_size, self._block_size) for kind in self._kinds]
        tables = [
            [NULL_BLOCK] * first + self.pool.find_prefix(self._key(sequence, group, i) for i in range(first, count))
            for group, first in enumerate(firsts)
        ]
        return Prefix(tables, count * self._block_size)

    def find_leader(self, sequence: Sequence, found: int) -> tuple[RunningSequence, int] | None:
        """Return a running sequence that will cache what follows the `found` blocks of `sequence`, and up to where."""
        size = self._block_size
        first = max(found, blocks_for(_WORTH_WAITING_TOKENS, size) - 1)
        for running in self._filling:
            end = min(self._reusable(sequence), (len(running.sequence.tokens) - 1) // size)
            shared = first
            while shared < end and running.sequence.block_hash(shared, size) == sequence.block_hash(shared, size):
                shared += 1
            if shared > max(first, running.blocks.committed) and not running.ended:
                return running, shared
        return None

    def blocks_to_start(self, sequence: Sequence, prefix: Prefix) -> int:
        """Count what computing all its known tokens would take out of the pool, given what `find_prefix` returned."""
        found = _held(prefix.tables)
        return self._demand.blocks(len(sequence.tokens)) - len(found) + self.pool.count_unheld(found)

    def blocks_to_catch_up(self, running: RunningSequence) -> int:
        return max(0, self._demand.blocks(running.known) - len(_held(running.blocks.tables)))

    def blocks_for_batch(self, batch: Batch) -> int:
        lacking = [
            tokens for running, size in batch if (tokens := running.computed + size - running.blocks.capacity) > 0
        ]
        return sum([blocks_for(tokens, self._block_size) for tokens in lacking]) * len(self._kinds)

    def has_room_for(self, batch: Batch) -> bool:
        return self.blocks_for_batch(batch) <= self.pool.free

    def start(self, sequence: Sequence, slot: int, prefix: Prefix) -> RunningSequence:
        """Take hold of the blocks that `find_prefix` gave."""
        tables, cached = prefix
        blocks = BlockAllocation(tables, len(tables[0]) * self._block_size, committed=cached // self._block_size)
        end = min(sequence.end, self.reach(sequence)) + sequence.request.task.pools  # Its vector counts as a token.
        known = len(sequence.tokens)
        running = RunningSequence(sequence, slot, blocks, end, known=known, computed=cached, sent=known)
        self.writer.admit(sequence, slot)
        for group, table in enumerate(tables):
            for index, block in enumerate(table):
                if block != NULL_BLOCK:
                    self.pool.share(block)
                    self.writer.edit(group, slot, index, NULL_BLOCK, block)
        self._bookmarks.remove(sequence)
        if self._is_cached(sequence):
            self._filling[running] = None
        return running

    def grow(self, running: RunningSequence, tokens: int) -> None:
        blocks = running.blocks
        while blocks.capacity < tokens:
            blocks.capacity += self._block_size
            for group, table in enumerate(blocks.tables):
                table.append(self.pool.allocate())
                self.writer.edit(group, running.slot, len(table) - 1, NULL_BLOCK, table[-1])

    def reserve(self, running: RunningSequence, tokens: int) -> bool:
        """Hold blocks for `tokens` until `trim`, if they are free."""
        if has_room := self.blocks_for_batch([(running, tokens - running.computed)]) <= self.pool.free:
            self.grow(running, tokens)
        return has_room

    def trim(self, running: RunningSequence) -> None:
        """Give back the blocks beyond its computed tokens."""
        blocks = running.blocks
        while blocks.capacity - self._block_size >= running.computed:
            blocks.capacity -= self._block_size
            for group, table in enumerate(blocks.tables):
                self._drop(running, group, len(table) - 1)
                table.pop()

    def rewind(self, running: RunningSequence) -> None:
        """Take back the draft tokens that it has rejected. It must have no step in flight."""
        running.rewind()
        self.trim(running)

    def commit(self, running: RunningSequence, computed: int) -> None:
        """Offer newly full blocks to the prefix cache, and free those that no later token reads."""
        if computed // self._block_size == running.blocks.committed and self._keeps_all_blocks:
            return
        sequence, blocks = running.sequence, running.blocks
        computed = min(computed, len(sequence.tokens) - 1)  # Any more were computed from tokens that it did not keep.
        full = computed // self._block_size
        for group, (table, kind) in enumerate(zip(blocks.tables, self._kinds, strict=True)):
            for index in range(blocks.committed, full) if self._is_cached(sequence) else ():
                self.pool.publish(table[index], self._key(sequence, group, index))
            first = end = kind.first_block_needed(computed, self._block_size)
            while first and table[first - 1] != NULL_BLOCK:
                first -= 1
            for index in range(first, end):
                self._drop(running, group, index)
        blocks.committed = full
        if computed + self._block_size > len(sequence.tokens):
            self._filling.pop(running, None)

    def release(self, running: RunningSequence) -> None:
        """A prefix is of use only in every group at once, so their blocks of one index go together."""
        self._filling.pop(running, None)
        self.pool.release(_held(zip(*running.blocks.tables, strict=True)))

    def hand_on(self, progress: dict[RunningSequence, int]) -> KeptCache:
        """End the epoch. Take each sequence that holds blocks, oldest first, and the tokens that it has computed."""
        for running, computed in reversed(progress.items()):
            if not running.ended and (prefix := self._resumable(running, computed)) is not None:
                self._bookmarks.leave(running.sequence, prefix)
            self.release(running)
        return KeptCache(self.pool, self._bookmarks)

    def _resumable(self, running: RunningSequence, computed: int) -> Prefix | None:
        """The failed steps may have written anything from `computed` on, but nothing before it."""
        size, computed = self._block_size, min(computed, running.sequence.next_position - 1)
        # A committed block may be shared, so it is never written again.
        if not self.can_rewind or computed < max(1, running.blocks.committed * size):
            return None
        firsts = [kind.first_block_needed(computed, size) for kind in self._kinds]
        tables = zip(firsts, running.blocks.tables, strict=True)
        return Prefix(
            [[NULL_BLOCK] * first + table[first : blocks_for(computed, size)] for first, table in tables], computed
        )

    def _drop(self, running: RunningSequence, group: int, index: int) -> None:
        table = running.blocks.tables[group]
        block, table[index] = table[index], NULL_BLOCK
        self.pool.release([block])
        self.writer.edit(group, running.slot, index, block, NULL_BLOCK)

    def _is_cached(self, sequence: Sequence) -> bool:
        return self._caching and sequence.request.task.prefix_cached

    def _reusable(self, sequence: Sequence) -> int:
        """The token before the next one that needs logits must be computed again."""
        position = max(sequence.next_position, sequence.scored_ahead)
        return (position - 1) // self._block_size if self._is_cached(sequence) else 0

    def _blocks_cached(self, sequence: Sequence) -> int:
        """Count its first blocks that could be reused, and that every group which keeps all of its blocks has."""
        count = self._reusable(sequence)
        for group, kind in enumerate(self._kinds):
            if kind.keeps_all_blocks:
                count = len(self.pool.find_prefix(self._key(sequence, group, index) for index in range(count)))
        return count

    def _last_gap(self, sequence: Sequence, count: int) -> int | None:
        """Return the index of a block that a group needs after `count` blocks and lacks. No longer prefix will do."""
        for group, kind in enumerate(self._kinds):
            if not kind.keeps_all_blocks:
                first = kind.first_block_needed(count * self._block_size, self._block_size)
                for index in reversed(range(first, count)):
                    if not self.pool.has(self._key(sequence, group, index)):
                        return index
        return None

    def _key(self, sequence: Sequence, group: int, index: int) -> bytes:
        return sequence.block_hash(index, self._block_size) + group.to_bytes(2)


def _held(tables: Iterable[Iterable[int]]) -> list[int]:
    return [block for table in tables for block in table if block != NULL_BLOCK]
