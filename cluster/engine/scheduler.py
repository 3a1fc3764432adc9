"""One epoch's batching: which sequences compute how many tokens in each step.

There are no prefill and decode phases. Computed tokens catch up with known tokens, under one budget a step. Decodes,
which lack one token, go first; prefills, which lack more, share the rest. Nothing starves: the queue bounds
overtaking, the oldest prefill keeps half of the prefills' budget, and the oldest sequence is never preempted.
"""

import math
from collections import deque
from typing import NamedTuple

from lockstep.cluster.engine.cache.kept import KeptCache, Prefix
from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import Batch, Chunk, RunningSequence
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.engine.waiting import WaitingQueue
from lockstep.cluster.protocol.request import Output, RequestError
from lockstep.workers.protocol.steps import StepPlan, StepResult

_SHORTER_BY = 4
"""A prefill may run beside an older one that has this many times as much left."""
_UNPACED_STEPS = 2
"""A prefill that so many full steps would hold is soon over. Cutting it finer would cost throughput."""

_NON_FINITE = RequestError("failed", "the model gave logits that are not finite for this request")


class Step(NamedTuple):
    plan: StepPlan
    chunks: list[Chunk]


class _AdmissionCost(NamedTuple):
    """What the head of the queue needs to start. Finding out walks its prompt, so this is kept while it waits."""

    sequence: Sequence
    uncached: int
    blocks: int
    leader: tuple[RunningSequence, int] | None
    """A running sequence that is computing its prefix, and how many blocks they share."""

    def must_wait(self, max_tokens: int, free_blocks: int) -> bool:
        if self.leader is not None:
            running, shared = self.leader
            return not running.ended and running.blocks.committed < shared
        return self.uncached > max_tokens or self.blocks > free_blocks


class Scheduler:
    def __init__(
        self, config: EngineConfig, cache: KvCache, max_steps_in_flight: int, plugins: list[SchedulerPlugin]
    ) -> None:
        self._config, self._max_steps_in_flight, self._plugins = config, max_steps_in_flight, plugins
        self.cache = cache
        self.token_budget = config.max_num_batched_tokens
        self.tokens_a_prompt = math.inf
        """What each prompt, running or waiting, adds to a step that has decodes and a long prefill."""
        self.running: dict[str, RunningSequence] = {}
        """Oldest first."""
        self.in_flight: deque[Step] = deque()
        self.preemptions = 0
        self._waiting = WaitingQueue()
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._head_cost: _AdmissionCost | None = None

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, whose known tokens must fit the context."""
        self.cache.prepare(sequence)
        self._waiting.add(sequence)

    def remove(self, request_id: str) -> None:
        """Forget a sequence, if it is here. Its blocks are freed when its last step in flight retires."""
        self._waiting.discard(request_id)
        if (running := self.running.pop(request_id, None)) is not None:
            running.ended = True
            self._release_if_retired(running)

    def plan(self) -> StepPlan | None:
        """Return the next step, or None if there is nothing to do for now."""
        steps = len(self.in_flight)
        if steps == self._max_steps_in_flight or not all(
            each.allows_step(self.running, steps) for each in self._plugins
        ):
            return None
        batch = self._share_budget(may_admit=True)
        while not self.cache.has_room_for(batch):
            if self.in_flight:
                return None  # They may free blocks, and a victim's could not be reused before they retire.
            self.preemptions += 1
            self._requeue(next(reversed(self.running.values())).sequence)
            batch = self._share_budget(may_admit=False)
        if not batch:
            return None
        for plugin in self._plugins:
            plugin.extend_batch(batch, max(0, self.token_budget - sum([size for _, size in batch])))
        chunks = [running.advance(size) for running, size in batch]
        for running, _ in batch:
            if running.computed > running.blocks.capacity:
                self.cache.grow(running, running.computed)
        fields = {name: value for plugin in self._plugins for name, value in plugin.plan_fields(chunks).items()}
        plan = self.cache.writer.write(chunks, **fields)
        self.in_flight.append(Step(plan, chunks))
        for plugin in self._plugins:
            plugin.on_plan(plan, chunks)
        return plan

    def commit(self, result: StepResult) -> list[Output]:
        """Retire the oldest step in flight."""
        plan, chunks = self.in_flight.popleft()
        for plugin in self._plugins:
            plugin.complete_result(chunks, result)
        outputs, pooled, commit_blocks = [], result.pooled or {}, self.cache.commit
        errors = dict.fromkeys(result.non_finite, _NON_FINITE)
        errors |= {index: RequestError("failed", reason) for index, reason in (result.failed or {}).items()}
        for index, (running, start, size, _) in enumerate(chunks):
            running.steps_in_flight -= 1
            if running.ended:
                self._release_if_retired(running)
                continue
            if running.void_steps:
                running.void_steps -= 1
                continue
            sequence, tokens = running.sequence, result.tokens[index]
            if index in errors:
                outputs.append(sequence.refuse(errors[index]))
                self.remove(sequence.id)
                continue
            output = sequence.accept(tokens, result.logprobs.get(index)) if tokens else None
            if index in pooled:
                output = sequence.accept_pooled(pooled[index])
            commit_blocks(running, start + size)
            if output is not None:
                outputs.append(output)
                if output.finish_reason:
                    self.remove(sequence.id)
                elif sequence.next_position == running.end < self.cache.context:
                    self._requeue(sequence)  # See `KvCache.reach`.
        for plugin in self._plugins:
            plugin.on_commit(plan, chunks, result)
        return outputs

    def hand_on(self) -> KeptCache:
        """Void the steps in flight, and return the cache as the committed ones left it. Call nothing after this."""
        progress = {running: running.computed for running in self.running.values()}
        for running, start, _, _ in (chunk for step in self.in_flight for chunk in step.chunks):
            progress[running] = min(progress.get(running, start), start)
        return self.cache.hand_on(progress)

    def _share_budget(self, *, may_admit: bool) -> Batch:
        batch: Batch = []
        prefills, rewound, any_paused, awaiting = list[RunningSequence](), list[RunningSequence](), False, 0
        for running in self.running.values():
            if (backlog := running.backlog) == 1:
                batch.append((running, 1))
            elif backlog:
                (rewound if running.known == running.rewound_at else prefills).append(running)
            else:
                any_paused |= running.paused
                awaiting += running.awaits_sample
        del batch[min(self.token_budget, *[plugin.most_decodes(len(batch), awaiting) for plugin in self._plugins]) :]
        budget = self.token_budget - len(batch)
        for running in rewound:
            if size := min(running.backlog, budget):
                batch.append((running, size))
                budget -= size
        if batch or awaiting or any_paused:
            budget = min(budget, self._config.prompt_tokens_beside_streams or budget)
            if (batch or awaiting) and prefills and prefills[0].prefill_size > _UNPACED_STEPS * self.token_budget:
                budget = int(min(budget, self.tokens_a_prompt * (len(prefills) + len(self._waiting))))
        if may_admit and budget and self._free_slots and self._waiting.peek() is not None:
            self._admit(prefills, budget, self.cache.blocks_for_batch(batch))
        if prefills and 1 < (least := _least_chunk(prefills[0])) <= self.token_budget - sum(size for _, size in batch):
            budget = max(budget, least if prefills[0].sequence.request.task.chunked else 0)
        batch += _share_among_prefills(prefills, budget)
        if prefills and (oldest := next(iter(self.running.values()))) is prefills[0] and _is_left_out(oldest, batch):
            return [(oldest, _least_chunk(oldest))]
        return batch

    def _admit(self, prefills: list[RunningSequence], budget: int, blocks_claimed: int) -> None:
        """Add to `prefills` from the head of the queue, while there is budget, and room for all their known tokens."""
        cache, spare = self.cache, budget - sum(running.backlog for running in prefills)
        free_blocks = cache.pool.free - blocks_claimed - sum(map(cache.blocks_to_catch_up, prefills))
        while self._free_slots and (sequence := self._waiting.peek()) is not None:
            if spare <= 0 and (len(prefills) > 1 or budget == 1):
                return
            for plugin in self._plugins:
                sequence = plugin.next_to_start(sequence, self._waiting)
            max_tokens = prefills[0].backlog // _SHORTER_BY if spare <= 0 else cache.context
            if (cost := self._head_cost) and cost.sequence is sequence and cost.must_wait(max_tokens, free_blocks):
                return
            if not all(plugin.may_start(sequence) for plugin in self._plugins):
                return
            prefix = cache.find_prefix(sequence)
            self._head_cost = cost = _AdmissionCost(
                sequence,
                uncached=len(sequence.tokens) - prefix.tokens,
                blocks=cache.blocks_to_start(sequence, prefix),
                leader=cache.find_leader(sequence, len(prefix.tables[0])),
            )
            if cost.must_wait(max_tokens, free_blocks):
                return
            prefills.append(self._start(sequence, prefix))
            spare, free_blocks = spare - cost.uncached, free_blocks - cost.blocks

    def _start(self, sequence: Sequence, prefix: Prefix) -> RunningSequence:
        self._waiting.take(sequence)
        self._head_cost = None
        self.running[sequence.id] = running = self.cache.start(sequence, self._free_slots.pop(), prefix)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(running.computed, sequence.request.prompt_len)
        for plugin in self._plugins:
            plugin.on_start(running)
        return running

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence.id)
        self.cache.prepare(sequence)
        self._waiting.add_preempted(sequence)

    def _release_if_retired(self, running: RunningSequence) -> None:
        if running.steps_in_flight == 0:
            self.cache.release(running)
            self._free_slots.append(running.slot)


def _least_chunk(prefill: RunningSequence) -> int:
    task = prefill.sequence.request.task
    return task.least_chunk(prefill.computed) if task.chunked else prefill.backlog


def _is_left_out(prefill: RunningSequence, batch: Batch) -> bool:
    """Whether it cannot be cut finer and does not fit. Once it is the oldest sequence, it gets a step to itself."""
    unchunked = prefill.backlog > 0 and (not prefill.sequence.request.task.chunked or _least_chunk(prefill) > 1)
    return unchunked and all(running is not prefill for running, _ in batch)


def _share_among_prefills(prefills: list[RunningSequence], budget: int) -> Batch:
    """The oldest goes first, but a short one does not wait for a long one to end."""
    short = prefills[-1] if prefills and prefills[-1].backlog * _SHORTER_BY <= prefills[0].backlog else None
    set_aside = min(short.backlog, budget // 2) if short else 0
    budget -= set_aside
    batch = []
    for running in prefills:
        budget += set_aside if running is short else 0
        size = running.sequence.request.task.cut_chunk(running.computed, min(running.backlog, budget))
        if size and (size == running.backlog or running.sequence.request.task.chunked):
            batch.append((running, size))
            budget -= size
    return batch
