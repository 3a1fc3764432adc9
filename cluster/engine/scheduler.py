"""One epoch's batching: which sequences compute how many tokens in each step, and in which blocks.

There are no prefill and decode phases. Computed tokens catch up with known tokens, oldest sequence first,
under one budget a step. Nothing starves: the queue bounds overtaking, and the oldest is never preempted.
"""

from collections import deque

from cluster.engine.block_pool import BlockPool
from cluster.engine.config import EngineConfig
from cluster.engine.plan_writer import Chunk, PlanWriter
from cluster.engine.request import Output, RequestError
from cluster.engine.sequence import Lease, Sequence
from cluster.engine.waiting import WaitingQueue
from workers.block_tables import blocks_for
from workers.messages import StepPlan, StepResult

MAX_STEPS_IN_FLIGHT = 2
"""The ranks have their next step queued while the controller deals with the last one."""

_NON_FINITE = RequestError("failed", "the model gave logits that are not finite for this request")


class Scheduler:
    def __init__(self, config: EngineConfig, epoch: int, num_blocks: int) -> None:
        self._config, self._block_size = config, config.block_size
        self.token_budget = config.max_num_batched_tokens
        self.pool = BlockPool(num_blocks)
        self.context = min(config.max_model_len, num_blocks * config.block_size)
        """No sequence is taken past this many tokens."""
        self.running: dict[str, Lease] = {}
        """Oldest first."""
        self.in_flight: deque[list[Chunk]] = deque()
        self.preemptions = 0
        self._waiting = WaitingQueue()
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._writer = PlanWriter(epoch, config.max_num_seqs, blocks_for(config.max_model_len, config.block_size))

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, whose known tokens must fit the context."""
        self._waiting.add(sequence)

    def remove(self, request_id: str) -> None:
        """Forget a sequence, if it is here. Its blocks are freed when its last step in flight retires."""
        self._waiting.discard(request_id)
        if (lease := self.running.pop(request_id, None)) is not None:
            lease.ended = True
            self._release_if_retired(lease)

    def plan(self) -> StepPlan | None:
        """Return the next step, or None if there is nothing to do until a step commits or a request comes."""
        if len(self.in_flight) == MAX_STEPS_IN_FLIGHT:
            return None
        preemptions = self.preemptions
        work, budget, blocks_needed = self._share_budget()
        while blocks_needed > self.pool.free:
            if self.in_flight:
                return None  # They may free blocks, and a victim's could not be reused before they retire.
            self._preempt(next(reversed(self.running.values())))
            work, budget, blocks_needed = self._share_budget()
        chunks = [self._advance(lease, size) for lease, size in work]
        while budget and self.preemptions == preemptions and (lease := self._admit_next()) is not None:
            chunks.append(self._advance(lease, min(lease.backlog, budget)))
            budget -= chunks[-1].size
        if not chunks:
            return None
        self.in_flight.append(chunks)
        return self._writer.write(chunks)

    def commit(self, result: StepResult) -> list[Output]:
        """Retire the oldest step in flight."""
        outputs = []
        for index, (lease, start, size, _) in enumerate(self.in_flight.popleft()):
            lease.steps_in_flight -= 1
            if lease.ended:
                self._release_if_retired(lease)
                continue
            if index in result.non_finite:
                output = lease.sequence.refuse(_NON_FINITE)
            else:
                if (start + size) // self._block_size > lease.published:
                    self._publish(lease, start + size)
                if not result.tokens[index]:
                    continue
                output = lease.sequence.accept(result.tokens[index], result.logprobs.get(index))
            outputs.append(output)
            if output.is_last:
                self.remove(output.id)
        return outputs

    def _share_budget(self) -> tuple[list[tuple[Lease, int]], int, int]:
        """Return each running sequence's tokens for this step, the budget left, and the new blocks needed."""
        work, budget, blocks_needed = [], self.token_budget, 0
        for lease in self.running.values():
            if size := min(lease.backlog, budget):
                work.append((lease, size))
                budget -= size
                blocks_needed += blocks_for(lease.planned + size, self._block_size) - len(lease.blocks)
        return work, budget, blocks_needed

    def _advance(self, lease: Lease, size: int) -> Chunk:
        start = lease.planned
        lease.planned += size
        while len(lease.blocks) * self._block_size < lease.planned:
            self._writer.append_block(lease, self.pool.allocate())
        samples = lease.planned == lease.known
        lease.known += samples
        lease.steps_in_flight += 1
        return Chunk(lease, start, size, samples)

    def _admit_next(self) -> Lease | None:
        """Start the sequence at the head of the queue, if there is room for all of its known tokens."""
        if not self._free_slots or (sequence := self._waiting.peek()) is None:
            return None
        # The token before the next one to report must be computed again, for its logits.
        reusable = (sequence.next_position - 1) // self._block_size if self._config.enable_prefix_caching else 0
        cached = self.pool.find_prefix(sequence.block_hash(index, self._block_size) for index in range(reusable))
        missing = blocks_for(len(sequence.tokens), self._block_size) - len(cached)
        if missing + self.pool.count_unheld(cached) > self.pool.free:
            return None
        self._waiting.take(sequence)
        end = min(sequence.end, self.context)
        lease = Lease(sequence, self._free_slots.pop(), end, known=len(sequence.tokens), published=len(cached))
        lease.planned = len(cached) * self._block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(lease.planned, sequence.request.prompt_len)
        self._writer.admit(lease)
        for block in cached:
            self.pool.share(block)
            self._writer.append_block(lease, block)
        self.running[sequence.id] = lease
        return lease

    def _publish(self, lease: Lease, computed: int) -> None:
        full = computed // self._block_size
        if self._config.enable_prefix_caching:
            for index in range(lease.published, full):
                self.pool.publish(lease.blocks[index], lease.sequence.block_hash(index, self._block_size))
        lease.published = full

    def _preempt(self, lease: Lease) -> None:
        self.preemptions += 1
        self.remove(lease.sequence.id)
        self._waiting.add_preempted(lease.sequence)

    def _release_if_retired(self, lease: Lease) -> None:
        if lease.steps_in_flight == 0:
            self.pool.release(lease.blocks)
            self._free_slots.append(lease.slot)
