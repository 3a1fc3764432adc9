"""The cache of a model that also has recurrent state: which page of state each step reads, and which it writes.

State cannot be taken back, or cut off at a shorter prefix. So a page that must be kept as it is, as a snapshot for the
prefix cache or in case a draft is rejected, is only read from then on, and the next step writes to another.
"""

from dataclasses import dataclass, field, replace

from lockstep.cluster.engine.cache.block_pool import BlockPool
from lockstep.cluster.engine.cache.kept import KeptCache, Prefix
from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import Batch, RunningSequence
from lockstep.cluster.engine.sequence import Sequence
from lockstep.workers.protocol.cache_kinds import NULL_STATE, state_entry

_FEWEST_BLOCKS = 4
"""A snapshot ends a chunk early, which is not worth it for a prefix that is shorter than this."""
_LEAST_PERIOD_BLOCKS = 16


@dataclass
class _Pages:
    """Those of one running sequence."""

    current: int
    """Holds its state once the steps in flight are done."""
    fresh: int
    """What its next step must write, as `current` is to be kept; or else null."""
    kept: dict[int, int]
    """By the position up to which they hold the state."""
    snapshot_at: int
    """The position of its latest snapshot."""
    stops: set[int] = field(default_factory=set)
    """Positions at which a later request is likely to want a snapshot."""
    drafted_from: int | None = None
    entry: int = 0


class HybridCache(KvCache, SchedulerPlugin):
    """A running sequence needs just one page, so none is ever preempted for want of them."""

    def __init__(self, config: EngineConfig, epoch: int, offered: EpochConfig, kept: KeptCache | None = None) -> None:
        super().__init__(config, epoch, offered, kept)
        assert offered.states is not None
        pages = offered.states.pages_beside(offered.num_blocks, config.block_size)
        self.states = (kept and kept.states) or BlockPool(pages)
        self.can_rewind, self._group = False, len(self._kinds)
        self._period = max(offered.states.tokens_per_state, _LEAST_PERIOD_BLOCKS * config.block_size)
        self._pages: dict[RunningSequence, _Pages] = {}

    def may_start(self, sequence: Sequence) -> bool:
        return self.states.free >= 2  # A snapshot to read, and a page to write.

    def find_leader(self, sequence: Sequence, found: int) -> tuple[RunningSequence, int] | None:
        if (leader := super().find_leader(sequence, found)) is not None:
            self._pages[leader[0]].stops.add(leader[1] * self._block_size)
        return leader

    def start(self, sequence: Sequence, slot: int, prefix: Prefix) -> RunningSequence:
        """Plan a snapshot where it parts from what is cached, and one just short of its end.

        A chat's next turn repeats this one's prompt, but often not the last few tokens, which open the reply.
        """
        size, blocks = self._block_size, len(prefix.tables[0])
        stops = self._blocks_cached(sequence), (len(sequence.tokens) - max(1, size // 2)) // size
        running = super().start(sequence, slot, prefix)
        kept = {}
        if blocks:
            (kept[running.computed],) = self.states.find_prefix([self._key(sequence, self._group, blocks - 1)])
            self.states.share(kept[running.computed])
        pages = _Pages(kept.get(running.computed, NULL_STATE), self.states.allocate(), kept, running.computed)
        pages.stops = {stop * size for stop in stops if stop - blocks >= _FEWEST_BLOCKS}
        self._pages[running] = pages
        return running

    def has_room_for(self, batch: Batch) -> bool:
        return super().has_room_for(batch) and sum(self._needs_page(*entry) for entry in batch) <= self.states.free

    def extend_batch(self, batch: Batch, spare_tokens: int) -> None:
        """End each chunk at its snapshot, if it has one, and name its pages."""
        for running, size in batch:
            if self._needs_page(running, size):
                self._keep(self._pages[running], running.computed)
        for index, (running, size) in enumerate(batch):
            pages = self._pages[running]
            source, pages.current, pages.fresh = pages.current, pages.fresh or pages.current, NULL_STATE
            if (entry := state_entry(source, pages.current)) != pages.entry:
                self.writer.edit(self._group, running.slot, 0, pages.entry, entry)
                pages.entry = entry
            pages.drafted_from = running.computed if running.computed + size > running.known else None
            if pages.drafted_from is None and self.states.free and (stop := self._find_stop(running, size)):
                batch[index], pages.snapshot_at = (running, stop - running.computed), stop
                self._keep(pages, stop)

    def commit(self, running: RunningSequence, computed: int) -> None:
        pages = self._pages[running]
        if self._has_rejected(running, computed):
            assert pages.drafted_from is not None
            computed = pages.drafted_from
        super().commit(running, computed)
        for position in [position for position in pages.kept if position < computed]:
            self.states.release([pages.kept.pop(position)])
        blocks, rest = divmod(computed, self._block_size)
        if computed in pages.kept and not rest and self._is_cached(running.sequence):
            self.states.publish(pages.kept[computed], self._key(running.sequence, self._group, blocks - 1))

    def rewind(self, running: RunningSequence) -> None:
        """After a rejected draft token, go back to before the draft. The next step computes the accepted ones again."""
        pages = self._pages[running]
        if self._has_rejected(running, running.computed):
            assert pages.drafted_from is not None
            pages.current, pages.fresh = pages.kept[pages.drafted_from], pages.current
            running.rewind(pages.drafted_from)
            self.trim(running)

    def release(self, running: RunningSequence) -> None:
        super().release(running)
        pages = self._pages.pop(running)
        self.states.release(sorted({pages.current, pages.fresh, *pages.kept.values()} - {NULL_STATE}))

    def hand_on(self, progress: dict[RunningSequence, int]) -> KeptCache:
        """A failed step may have spoilt the page that it wrote, so each sequence goes back to its last snapshot."""
        return replace(super().hand_on(progress), states=self.states)

    def _keep(self, pages: _Pages, position: int) -> None:
        pages.kept[position], pages.fresh = pages.current, self.states.allocate()

    def _needs_page(self, running: RunningSequence, size: int) -> bool:
        """Whether these tokens include a draft, and would overwrite the only state from before it."""
        return running.computed + size > running.known and not self._pages[running].fresh

    def _has_rejected(self, running: RunningSequence, computed: int) -> bool:
        return computed >= len(running.sequence.tokens) and not running.sequence.request.task.pools

    def _find_stop(self, running: RunningSequence, size: int) -> int | None:
        """Return where in the next `size` tokens to take a snapshot."""
        pages, start, end = self._pages[running], running.computed, running.computed + size
        stops = [stop for stop in pages.stops if start < stop <= end]
        whole = end - end % self._block_size
        if start < whole >= pages.snapshot_at + self._period and (whole == end or end < running.known):
            stops.append(whole)
        if not running.sequence.request.task.chunked:
            stops = [stop for stop in stops if stop == end]
        return min(stops) if stops and self._is_cached(running.sequence) else None

    def _last_gap(self, sequence: Sequence, count: int) -> int | None:
        has_snapshot = self.states.has(self._key(sequence, self._group, count - 1))
        return super()._last_gap(sequence, count) if has_snapshot else count - 1
