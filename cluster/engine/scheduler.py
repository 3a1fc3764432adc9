"""One epoch's batching: which sequences compute how many tokens in each step.

There are no prefill and decode phases. Computed tokens catch up with known tokens, under one budget a step. Streams,
which lack one token, go first; prompts, which lack more, share the rest. Nothing starves: the queue bounds
overtaking, the oldest prompt keeps half of the prompts' budget, and the oldest sequence is never preempted.
"""

from collections import deque
from typing import NamedTuple

from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.grammar_masks import PendingGrammarMasks
from lockstep.cluster.engine.plan_writer import Chunk, PlanWriter
from lockstep.cluster.engine.sequence import RunningSequence, Sequence
from lockstep.cluster.engine.speculation.ngram import NgramProposer
from lockstep.cluster.engine.waiting import WaitingQueue
from lockstep.cluster.protocol.request import Output, RequestError
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.cache_layout import NO_WINDOWS, Windows
from lockstep.workers.protocol.steps import StepPlan, StepResult

MAX_STEPS_IN_FLIGHT = 2
"""The ranks have their next step queued while the controller deals with the last one."""

_SHORTER_BY = 4
"""A prompt may run beside an older one that has this many times as much left."""

_NON_FINITE = RequestError("failed", "the model gave logits that are not finite for this request")

_Work = list[tuple[RunningSequence, int]]


class _Look(NamedTuple):
    """What the head of the queue needs to start. Finding out walks its prompt, so this is kept while it waits."""

    sequence: Sequence
    uncached: int
    blocks: int
    leader: tuple[RunningSequence, int] | None
    """A running sequence that is computing its prefix, and how many blocks they share."""

    def must_wait(self, longest: int, room: int) -> bool:
        if self.leader is not None:
            lease, shared = self.leader
            return not lease.ended and lease.settled < shared
        return self.uncached > longest or self.blocks > room


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        epoch: int,
        num_blocks: int,
        windows: Windows = NO_WINDOWS,
        rope_switch: int | None = None,
    ) -> None:
        """A sequence that grows past `rope_switch` tokens is computed again, with longrope's long factors."""
        width = blocks_for(config.max_model_len, config.block_size)
        self._config, self._block_size = config, config.block_size
        self._writer = PlanWriter(epoch, config.max_num_seqs, width, len(windows))
        self._cache = KvCache(config, num_blocks, windows, self._writer)
        self._has_windows, self._rope_switch = any(windows), rope_switch
        self.pool = self._cache.pool
        self.token_budget = config.max_num_batched_tokens
        self.context = self._cache.demand.context(num_blocks, config.max_model_len)
        """No sequence is taken past this many tokens."""
        self.running: dict[str, RunningSequence] = {}
        """Oldest first."""
        self.in_flight: deque[list[Chunk]] = deque()
        self.masks = PendingGrammarMasks()
        self.preemptions = 0
        self._waiting = WaitingQueue()
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._uncached: dict[RunningSequence, None] = {}
        """Running sequences whose known blocks have yet to reach the prefix cache."""
        self._last_look: _Look | None = None
        self._guesses: dict[int, list[int]] = {}
        """Those of the step in flight. A step that has any is alone in flight."""

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, whose known tokens must fit the context."""
        sequence.choose_rope(self._rope_switch)
        self._waiting.add(sequence)

    def remove(self, request_id: str) -> None:
        """Forget a sequence, if it is here. Its blocks are freed when its last step in flight retires."""
        self._waiting.discard(request_id)
        if (lease := self.running.pop(request_id, None)) is not None:
            lease.ended = True
            self._uncached.pop(lease, None)
            self._release_if_retired(lease)

    def plan(self) -> StepPlan | None:
        """Return the next step, or None if there is nothing to do until a step commits or a request or mask comes."""
        if len(self.in_flight) == MAX_STEPS_IN_FLIGHT or self.masks.is_owed or self._guesses:
            return None
        guessing = self._guess()
        if guessing and self.in_flight:
            return None  # Guesses follow a token that the controller has seen.
        work = self._share_budget(may_admit=True)
        while self._blocks_needed(work) > self.pool.free:
            if self.in_flight:
                return None  # They may free blocks, and a victim's could not be reused before they retire.
            self._preempt(next(reversed(self.running.values())))
            work = self._share_budget(may_admit=False)
        if not work:
            return None
        if guessing:
            self._guesses = self._fit_guesses(work, guessing)
        self.in_flight.append(chunks := self._advance(work))
        plan = self._writer.write(chunks, self._guesses)
        self.masks.owe(plan, chunks)
        return plan

    def commit(self, result: StepResult) -> list[Output]:
        """Retire the oldest step in flight."""
        outputs, guesses, self._guesses = [], self._guesses, {}
        block_size, has_windows, non_finite = self._block_size, self._has_windows, result.non_finite
        for index, (lease, start, size, samples) in enumerate(self.in_flight.popleft()):
            lease.steps_in_flight -= 1
            if lease.ended:
                self._release_if_retired(lease)
                continue
            if lease.withdrawn:
                lease.withdrawn = False
                continue
            sequence, tokens = lease.sequence, result.tokens[index]
            if index in non_finite:
                outputs.append(sequence.refuse(_NON_FINITE))
                self.remove(sequence.id)
                continue
            output = sequence.accept(tokens, result.logprobs.get(index)) if tokens else None
            if index in guesses:
                size = self._keep_right_guesses(lease, size - 1, len(tokens) - 1)
            if (start + size) // block_size > lease.settled or has_windows:
                self._settle(lease, start + size)
            if output is not None:
                outputs.append(output)
                if output.finish_reason:
                    self.remove(sequence.id)
                elif sequence.next_position == lease.end < self.context:  # It has outgrown the short factors.
                    self._requeue(sequence)
                elif sequence.has_grammar and samples:
                    self.masks.want(sequence)
        return outputs

    def _share_budget(self, *, may_admit: bool) -> _Work:
        """Return each sequence's tokens for this step."""
        work: _Work = []
        prompts, sitting_out = [], False
        for lease in self.running.values():
            if (backlog := lease.backlog) == 1:
                work.append((lease, 1))
            elif backlog:
                prompts.append(lease)
            else:
                sitting_out |= lease.needs_mask_first
        del work[self.token_budget :]
        budget = self.token_budget - len(work)
        if (work or sitting_out) and self._config.prompt_tokens_beside_streams:
            budget = min(budget, self._config.prompt_tokens_beside_streams)
        if may_admit and budget and self._free_slots and self._waiting.peek() is not None:
            self._admit(prompts, budget, self._blocks_needed(work))
        # A short prompt does not wait for a long one to end.
        short = prompts[-1] if prompts and prompts[-1].backlog * _SHORTER_BY <= prompts[0].backlog else None
        set_aside = min(short.backlog, budget // 2) if short else 0
        budget -= set_aside
        for lease in prompts:
            budget += set_aside if lease is short else 0
            if size := min(lease.backlog, budget):
                work.append((lease, size))
                budget -= size
        return work

    def _admit(self, prompts: list[RunningSequence], budget: int, blocks_claimed: int) -> None:
        """Add to `prompts` from the head of the queue, while there is budget, and room for all their known tokens."""
        spare = budget - sum(lease.backlog for lease in prompts)
        room = self.pool.free - blocks_claimed - sum(map(self._cache.blocks_to_catch_up, prompts))
        while self._free_slots and (sequence := self._waiting.peek()) is not None:
            if spare <= 0 and (len(prompts) > 1 or budget == 1):
                return
            longest = prompts[0].backlog // _SHORTER_BY if spare <= 0 else self.context
            if (last := self._last_look) and last.sequence is sequence and last.must_wait(longest, room):
                return
            tables = self._cache.find(sequence)
            self._last_look = look = _Look(
                sequence,
                uncached=len(sequence.tokens) - len(tables[0]) * self._block_size,
                blocks=self._cache.blocks_to_start(sequence, tables),
                leader=self._cache.leader_of(sequence, len(tables[0]), self._uncached),
            )
            if look.must_wait(longest, room):
                return
            prompts.append(self._start(sequence, tables))
            spare, room = spare - look.uncached, room - look.blocks

    def _start(self, sequence: Sequence, tables: list[list[int]]) -> RunningSequence:
        self._waiting.take(sequence)
        self._last_look = None
        end = min(sequence.end, self.context)
        if self._rope_switch is not None and not sequence.long_rope:
            end = min(end, self._rope_switch + 1)
        lease = RunningSequence(sequence, self._free_slots.pop(), end, tables, len(sequence.tokens))
        self._writer.admit(lease)
        self._cache.start(lease)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(lease.reused, sequence.request.prompt_len)
        if sequence.has_grammar:
            if sequence.mask is None:
                lease.needs_mask_first = True
                self.masks.want(sequence)
        elif self._config.speculation is not None:
            lease.guesser = NgramProposer(self._config.speculation)
        self.running[sequence.id], self._uncached[lease] = lease, None
        return lease

    def _blocks_needed(self, work: _Work) -> int:
        reach = self._cache.blocks_to_reach
        return sum([reach(lease, lease.planned + size) for lease, size in work if lease.planned + size > lease.room])

    def _advance(self, work: _Work) -> list[Chunk]:
        chunks = []
        for lease, size in work:
            start = lease.planned
            lease.planned = planned = start + size
            if planned > lease.room:
                self._cache.grow(lease)
            if samples := planned >= lease.known:
                lease.known, lease.needs_mask_first = planned + 1, False
            lease.steps_in_flight += 1
            chunks.append(tuple.__new__(Chunk, (lease, start, size, samples)))  # Twice as fast as `Chunk(...)`.
        return chunks

    def _settle(self, lease: RunningSequence, computed: int) -> None:
        self._cache.settle(lease, computed)
        if computed + self._block_size > len(lease.sequence.tokens):
            self._uncached.pop(lease, None)

    def _guess(self) -> dict[RunningSequence, list[int]]:
        speculation = self._config.speculation
        if speculation is None or len(self.running) > speculation.max_sequences:
            return {}
        return {
            lease: guess
            for lease in self.running.values()
            if lease.guesser and lease.backlog == 1 and lease.sequence.next_position > lease.sequence.request.prompt_len
            if (guess := lease.guesser.guess(lease.sequence.tokens)[: lease.end - lease.known - 1])
        }

    def _fit_guesses(self, work: _Work, guessing: dict[RunningSequence, list[int]]) -> dict[int, list[int]]:
        """Lengthen `work` by the guesses that the budget and the free blocks have room for."""
        budget, guesses = self.token_budget - sum(size for _, size in work), {}
        for index, (lease, size) in enumerate(work):
            if guess := guessing.get(lease, [])[:budget]:
                work[index] = lease, size + len(guess)
                if self._blocks_needed(work) > self.pool.free:
                    work[index] = lease, size
                else:
                    guesses[index], budget = guess, budget - len(guess)
        return guesses

    def _keep_right_guesses(self, lease: RunningSequence, guessed: int, kept: int) -> int:
        """Take back the wrong ones, and return how many of the step's tokens stand."""
        assert lease.guesser is not None
        length = len(lease.sequence.tokens)
        lease.guesser.learn(guessed, kept, length)
        start = lease.planned - guessed - 1
        lease.planned, lease.known = length - 1, length
        self._cache.trim(lease)
        return lease.planned - start

    def _preempt(self, lease: RunningSequence) -> None:
        self.preemptions += 1
        self._requeue(lease.sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence.id)
        sequence.choose_rope(self._rope_switch)
        self._waiting.add_preempted(sequence)

    def _release_if_retired(self, lease: RunningSequence) -> None:
        if lease.steps_in_flight == 0:
            self._cache.release(lease)
            self._free_slots.append(lease.slot)
