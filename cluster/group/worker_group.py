"""Forms the roster's processes into one epoch's ranks, broadcasts its steps, and winds it up after a fault."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from lockstep.cluster.engine.config import COMPUTE_BOUND_DECODES, EpochConfig
from lockstep.cluster.engine.recovery.health import Remedy
from lockstep.cluster.group.advice import explain_no_cache
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.launcher import Launcher
from lockstep.cluster.group.rank_link import RankError, RankLink
from lockstep.cluster.group.rendezvous import Rendezvous, bound_to_other_interface
from lockstep.cluster.group.roster import Roster
from lockstep.cluster.protocol.faults import Fault, FaultKind
from lockstep.workers.planning.room import usable_blocks
from lockstep.workers.protocol.cache_layout import BlockDemand
from lockstep.workers.protocol.config import BackendName
from lockstep.workers.protocol.messages import (
    CollectiveName,
    Joined,
    KernelFailure,
    Load,
    Placement,
)
from lockstep.workers.protocol.parallel import ParallelLayout
from lockstep.workers.protocol.steps import StepMasks, StepPlan, StepResult, merge_results
from lockstep.workers.protocol.wire import encode

logger = logging.getLogger("lockstep.group")

TICK_S = 0.25
"""Timeouts are counted in ticks, so a controller that was itself paused does not blame its ranks."""

_WARM_UP_TIMEOUT_S = 300.0
"""The first steps of an epoch may compile kernels."""
_LOADING_SILENCE_S = 60.0
"""Importing a large library can keep the control thread from running."""
_LAST_CHANCE_S = 1.0
_UNREMARKED_WAIT_S = 15.0
_FAILED_LAUNCHES_TO_GIVE_UP = 3


class EpochEndedError(Exception):
    """A fault has been recorded; `wind_up` returns it."""


class WorkerGroup:
    def __init__(
        self,
        config: GroupConfig,
        launcher: Launcher,
        on_result: Callable[[StepResult], None],
        on_bug: Callable[[Exception], None],
        on_stage: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`on_bug` gets any exception from the handling of a rank's message, in `on_result` or before it."""
        self._config, self._launcher, self._on_result, self._on_bug = config, launcher, on_result, on_bug
        self._on_stage, self._stages = on_stage, config.worker.stages
        self.roster = Roster(config, launcher)
        self.ranks: list[RankLink] = []
        self.collective: CollectiveName = "shm"
        self.failed_kernels: list[KernelFailure] = []
        self._logged_notes: set[str] = set()
        self.ended = asyncio.Event()
        """Set from the first fault of an epoch until the next is formed."""
        self._epoch, self.layout = 0, ParallelLayout()
        self._joined = self._stalled = False
        self._lineage = config.worker.weights or secrets.token_hex(16)
        """Weights that nothing identifies are kept for this controller alone."""
        self._trusts_memory, self._stamp, self._cache_kept = True, "", False
        self._faults: list[Fault] = []
        self._results: list[deque[StepResult]] = []
        self._steps_in_flight = self._ticks_without_progress = self._progress = 0

    @property
    def could_grow(self) -> bool:
        settled = time.monotonic() - self._config.reshard_delay_s
        usable = sum(link in self.ranks or link.connected_at < settled for link in self.roster.fit)
        return usable >= len(self.ranks) + self._stages

    async def form(self, epoch: int) -> EpochConfig:
        """Bring the ranks into `epoch` and return what they offer, or raise `EpochEndedError`."""
        self._epoch, self._faults, self._stalled, self._steps_in_flight = epoch, [], False, 0
        self.ended.clear()
        for link in self.ranks:
            link.on_fault = lambda kind, reason: None
        self._on_stage("waiting for the ranks' processes")
        self.ranks = await self._gather_ranks()
        while misbound := bound_to_other_interface(self._config, self.ranks):
            for link in misbound:
                logger.info("restarting process %d, as NCCL must change its network interface", link.hello.pid)
                link.drop()
            self.ranks = await self._gather_ranks()
        self.layout = ParallelLayout(len(self.ranks) // self._stages, self._stages)
        self._launcher.note_ranks([link.hello.node_id for link in self.ranks])
        self._results = [deque() for _ in self.ranks]
        for rank, link in enumerate(self.ranks):
            link.on_fault, link.on_result = (
                partial(self.record_fault, rank=rank),
                partial(self._collect, rank),
            )
            link.report_bugs_to(self._on_bug)
            logger.debug("rank %d is process %d on %s", rank, link.hello.pid, link.hello.node_address)
        if not all(link.loaded for link in self.ranks):
            self._on_stage("checking the kernels and loading the weights; a first start also compiles the kernels")
        await self._load()
        while any(link.failed_kernels for link in self.ranks):
            self._avoid_failed_kernels()
            await self._load()
        self._log_notes()
        offered = self._size_epoch()
        rendezvous = Rendezvous(self._config, self.layout, self.ranks)
        self.collective, self._joined = rendezvous.collective, True
        self._on_stage("connecting the ranks and allocating the KV cache")
        await self._finish("join the group", [self._join(rendezvous, offered.num_blocks)], self._config.load_timeout_s)
        decodes = COMPUTE_BOUND_DECODES[self._config.worker.device]
        return replace(offered, cache_kept=self._cache_kept, compute_bound_decodes=decodes)

    @property
    def backend(self) -> BackendName:
        return self._config.worker.backend

    def broadcast(self, plan: StepPlan | StepMasks) -> None:
        frame, is_plan = encode(plan), isinstance(plan, StepPlan)
        self._steps_in_flight += is_plan
        for link in self.ranks if is_plan else self.ranks[self.layout.sampling_ranks.start :]:
            link.send_plan(frame)

    def record_fault(self, kind: FaultKind, reason: str, rank: int | None = None) -> None:
        self._faults.append(Fault(kind, reason, rank))
        self.ended.set()

    def tick(self, *, serving: bool) -> None:
        """Send heartbeats, and look for a rank that is silent or a step that gets nowhere."""
        timeout_s = self._config.step_timeout_s
        for link in self.roster.links:
            limit_s = (
                timeout_s if link.loaded and link in self.ranks and serving else max(timeout_s, _LOADING_SILENCE_S)
            )
            if link.unanswered_pings * TICK_S > limit_s:
                link.drop("frozen", f"process {link.hello.pid} was silent for {limit_s:g} s")
            link.ping()
        progress = sum(link.last_pong.progress for link in self.ranks)
        waiting = self._steps_in_flight and progress == self._progress and not self.ended.is_set()
        self._progress, self._ticks_without_progress = (
            progress,
            self._ticks_without_progress + 1 if waiting else 0,
        )
        if self._ticks_without_progress * TICK_S > (timeout_s if serving else max(timeout_s, _WARM_UP_TIMEOUT_S)):
            self._stalled = True
            self.record_fault("collective", f"no rank made progress for {timeout_s:g} s (--step-timeout)")
        if serving:
            self.roster.stock_spares()

    async def wind_up(self) -> list[Fault]:
        """Get every rank out of the epoch, give up those that do not come, and return all that went wrong."""
        self.ended.set()
        alive = [link for link in self.ranks if not link.lost.is_set()]
        if self._stalled or any(fault.kind == "frozen" for fault in self._faults):
            stacks = await asyncio.gather(*(link.describe_stacks(_LAST_CHANCE_S) for link in self.ranks))
            logger.warning("%s", "\n".join(f"rank {rank}, {text}" for rank, text in enumerate(stacks)))
        joined, self._joined = self._joined, False
        if joined and alive:
            leaving = {asyncio.create_task(link.leave(self._epoch)): link for link in alive}
            patience_s = _LAST_CHANCE_S if self._stalled else self._config.step_timeout_s
            for task in (await asyncio.wait(leaving, timeout=patience_s))[1]:
                link = leaving[task]
                link.drop("frozen", f"process {link.hello.pid} is stuck at step {link.last_pong.step}")
        return list(self._faults)

    def apply(self, remedy: Remedy) -> None:
        self._trusts_memory = remedy.trusts_memory
        for rank, link in enumerate(self.ranks):
            if rank in remedy.retire_ranks:
                self.roster.retire(link)
            elif remedy.restart_group or rank in remedy.replace_ranks:
                link.drop()

    def _collect(self, rank: int, result: StepResult) -> None:
        if self.ended.is_set() or result.epoch != self._epoch:
            return
        self._results[rank].append(result)
        if all(self._results):
            results = [results.popleft() for results in self._results]
            first, *others = (results[rank] for rank in self.layout.sampling_ranks)
            self._steps_in_flight -= 1
            self._ticks_without_progress = 0
            if any(other.tokens != first.tokens for other in others):
                self.record_fault("digest", f"the ranks sampled different tokens at step {first.step}")
            else:
                self._on_result(merge_results(first, results))

    async def _gather_ranks(self) -> list[RankLink]:
        config, began = self._config, time.monotonic()
        fewest, too_few_at, remarked = config.min_size or config.size, began, False
        while True:
            now, fit = time.monotonic(), self.roster.fit
            seated, waited_s = fit if len(fit) >= fewest else self.roster.seated, now - began
            shrunk_already = 0 < len(self.ranks) <= len(seated)
            if len(seated) < fewest:
                too_few_at = now  # The delay starts once there are enough, or slow launches would use it up.
            elif len(seated) == config.size or shrunk_already or now - too_few_at > config.reshard_delay_s:
                return self._even_out(seated)
            if not seated and waited_s > config.reshard_delay_s:
                self.roster.settle_for(fewest)
            if waited_s > _UNREMARKED_WAIT_S and not remarked:
                remarked = True
                logger.warning(
                    "waiting for %d of the ranks; %s", config.size - len(seated), self._launcher.describe_room()
                )
            if len(self.roster.failed_launches) >= _FAILED_LAUNCHES_TO_GIVE_UP * config.size and not self.ranks:
                raise self._end("refused", f"the ranks' processes do not start: {self.roster.failed_launches[-1]}")
            if waited_s > config.placement_timeout_s and len(seated) < fewest:
                reason = f"no room after {config.placement_timeout_s:g} s: {self._launcher.describe_room()}"
                raise self._end("no_room" if self.ranks else "refused", reason)
            self.roster.changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.roster.changed.wait(), TICK_S)

    def _even_out(self, links: list[RankLink]) -> list[RankLink]:
        """Leave out what the stages cannot share, from those that have the most, so that each keeps to its node."""
        width, stages = self._config.tensor_size, list[list[RankLink]]([] for _ in range(self._stages))
        for link in links:
            stages[self.roster.seat_of(link) // width].append(link)
        for _ in range(len(links) % self._stages):
            max(stages, key=len).pop()
        return [link for stage in stages for link in stage]

    async def _load(self) -> None:
        worker, inherit = self._config.worker, self._trusts_memory
        loads = [link.load(Load(worker, self._place(link), self._lineage, inherit)) for link in self.ranks]
        try:
            await self._finish("load their weights", list(map(asyncio.shield, loads)), self._config.load_timeout_s)
        finally:
            self._record_loads()

    def _avoid_failed_kernels(self) -> None:
        """Switch every rank for good: they all sample, so they must all round alike."""
        failures = {failure.operation: failure for link in self.ranks for failure in link.failed_kernels}
        self.failed_kernels = [*self.failed_kernels, *failures.values()]
        worker = self._config.worker
        for failure in failures.values():
            logger.error("the %s back end's `%s` failed its check: %s", self.backend, failure.operation, failure.reason)
            worker = worker.avoiding(failure.operation)
        remedy = "on the reference back end" if worker.backend == "reference" else "without it"
        logger.error("serving %s, which is right but slower. Please report this as a bug", remedy)
        self._config = replace(self._config, worker=worker)
        self.roster.spare_config = worker

    def _log_notes(self) -> None:
        for link in self.ranks:
            for note in (link.loaded and link.loaded.notes) or []:
                if note not in self._logged_notes:
                    self._logged_notes.add(note)
                    logger.info("%s", note)

    def _record_loads(self) -> None:
        """A failure is held against a seat unless every rank had one."""
        failed = {fault.rank for fault in self._faults if fault.rank is not None}
        for rank, link in enumerate(self.ranks):
            if link.loaded or (rank in failed and len(failed) < len(self.ranks)):
                self.roster.record_load(link, failed=not link.loaded)

    def _place(self, link: RankLink) -> Placement:
        neighbours = sum(other.hello.node_address == link.hello.node_address for other in self.ranks)
        stage, rank = self.layout.coordinates(self.ranks.index(link))
        placement = Placement(
            stage=stage,
            rank=rank,
            world_size=self.layout.tensor_size,
            device_index=link.device_index,
            ranks_on_host=neighbours * self._config.groups_per_host,
            threads=self._config.threads_per_rank,
        )
        held = link.placement  # A survivor keeps its weights even if it has gained or lost a neighbour.
        return held if held and held.shard == placement.shard else placement

    def _size_epoch(self) -> EpochConfig:
        """Count the usable blocks. Each rank holds one more, the null block."""
        config, worker = self._config, self._config.worker
        loaded = [link.loaded for link in self.ranks if link.loaded]
        room = min(each.kv_blocks_room for each in loaded)
        demand = BlockDemand(
            tuple(loaded[0].cache_kinds), worker.block_size, worker.max_num_batched_tokens, loaded[0].states
        )
        num_blocks = config.num_blocks_override or usable_blocks(worker, demand, room)
        if num_blocks < demand.blocks(2):
            raise self._end("refused", explain_no_cache(config, len(self.ranks)))
        return EpochConfig(num_blocks, demand.kinds, loaded[0].rope_switch, self.layout, demand.states)

    async def _join(self, rendezvous: Rendezvous, num_blocks: int) -> None:
        joins = await rendezvous.open(self._epoch, num_blocks + 1)
        last, self._stamp, self._cache_kept = self._stamp, secrets.token_hex(16), False
        is_awaited = bool(last) or all(link.loaded and link.loaded.inherited for link in self.ranks)
        joining = [
            link.call(replace(join, stamp=self._stamp, is_awaited=is_awaited), Joined)
            for link, join in zip(self.ranks, joins, strict=True)
        ]
        replies = await asyncio.gather(*joining, return_exceptions=True)
        self._cache_kept = all(reply == Joined(last) for reply in replies)

    async def _finish(self, what: str, work: Sequence[Awaitable[None]], timeout_s: float) -> None:
        """Wait for all of `work`, unless the epoch ends first."""
        everything, ended = asyncio.gather(*work, return_exceptions=True), asyncio.ensure_future(self.ended.wait())
        everything.add_done_callback(lambda done: done.cancelled() or done.exception())  # Or asyncio would log it.
        try:
            await asyncio.wait([everything, ended], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if self.ended.is_set():
                raise EpochEndedError
            if not everything.done():
                for link in self.ranks:
                    link.drop("frozen", f"the ranks did not {what} in {timeout_s:g} s (--load-timeout)")
                raise self._end("frozen", f"the ranks did not {what}")
            for outcome in everything.result():
                if isinstance(outcome, BaseException) and not isinstance(outcome, RankError):
                    raise outcome
        finally:
            ended.cancel()
            everything.cancel()

    def _end(self, kind: FaultKind, reason: str) -> EpochEndedError:
        self.record_fault(kind, reason)
        return EpochEndedError()
