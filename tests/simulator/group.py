"""One epoch's ranks, the connections to them, and all the ways in which they fail."""

from collections import deque
from collections.abc import Set
from contextlib import suppress
from random import Random
from typing import Literal

from lockstep.cluster.protocol.faults import Fault, FaultKind
from lockstep.workers.errors import DigestMismatchError
from lockstep.workers.protocol import wire
from lockstep.workers.protocol.parallel import ParallelLayout
from lockstep.workers.protocol.steps import StepMasks, StepPlan, StepResult, merge_results
from tests.simulator.rank import Rank, Stream
from tests.simulator.scenario import OneWayKv, Scenario

Symptom = Literal["raised", "died", "frozen", "device", "out_of_memory"]

_SYMPTOMS: dict[str, Symptom] = {
    "raises": "raised",
    "kills": "died",
    "hangs": "frozen",
    "breaks_device": "device",
    "exhausts_memory": "out_of_memory",
}
_SPOILING = ("raised", "device", "digest", "out_of_memory")
_FLAKE_RATE = 0.4
_KEEPER_LOSS_RATE = 0.05


class Group:
    """Collectives hold a stage's ranks in step, so all compute a plan or none does. Their results travel separately."""

    def __init__(self, scenario: Scenario, rng: Random, tensor_size: int, num_blocks: int) -> None:
        self.layout = ParallelLayout(tensor_size, scenario.stages)
        self._scenario, self._rng, self._num_blocks = scenario, rng, num_blocks
        self.ranks = [
            Rank(
                scenario.config,
                num_blocks,
                scenario.poisons,
                scenario.windows,
                scenario.rope_switch,
                scenario.demand.states,
            )
            for _ in range(self.layout.size)
        ]
        self.faults: list[Fault] = []
        self.culprit: int | None = None
        """The seed of the poison request that caused `faults`, if one did."""
        self.oversized = False
        """Whether a step that was too large caused them."""
        self.next_symptom: Symptom | None = None
        """To strike one rank in the next step."""
        self.travelling: list[deque[StepResult]] = [deque() for _ in self.ranks]
        self._arrived: list[deque[StepResult]] = [deque() for _ in self.ranks]
        self._queued: list[deque[tuple[StepPlan, dict[int, range]]]] = [deque() for _ in range(scenario.stages)]
        self._streams: list[deque[Stream]] = [deque() for _ in self.ranks]
        """By rank: what the stage before has sent it."""
        self._masks: dict[int, dict[int, bytes]] = {}
        self._unanswered: deque[Set[int]] = deque()
        self._seed_in_slot: dict[int, int] = {}
        self._admitted: dict[int, int] = {}
        """By slot: the tokens that its sequence started with."""
        requests = [request for client in scenario.clients for request in client.requests]
        self._unchunked = {request.sampling.seed for request in requests if not request.task.chunked}
        self.unchunked_prefills = self.starts_inside_a_block = 0
        self._corrupted: set[int] = set()
        self._computed: dict[int, int] = {}
        """By slot: where its last chunk ended."""

    @property
    def in_flight(self) -> set[int]:
        """The seeds of the sequences in the steps that the controller has no result for."""
        return {seed for seeds in self._unanswered for seed in seeds}

    @property
    def steps_in_flight(self) -> int:
        return len(self._unanswered)

    def inherit(self, earlier: "Group") -> bool:
        """Give each rank the cache that was kept in its place, and return whether all have one."""
        if (len(earlier.ranks), earlier._num_blocks) != (len(self.ranks), self._num_blocks):
            return False
        heirs = [pair for pair in zip(self.ranks, earlier.ranks, strict=True) if self._rng.random() > _KEEPER_LOSS_RATE]
        for rank, before in heirs:
            rank.inherit(before)
        return len(heirs) == len(self.ranks)

    def disband(self) -> None:
        """Each rank gets some way into the steps that it has been sent. A fault of its own may spoil anything."""
        for index, rank in enumerate(self.ranks):
            queued = list(self._queued[self.layout.coordinates(index)[0]])
            with suppress(DigestMismatchError):
                for plan, _ in queued[: self._rng.randint(0, len(queued))]:
                    rank.tear(plan)
        for fault in self.faults:
            if fault.kind in _SPOILING:
                self.ranks[fault.rank].spoil()

    def send_masks(self, masks: StepMasks) -> None:
        plan, _ = self._queued[-1][-1]
        assert plan.masked and plan.step == masks.step, "masks must be the next command after their plan"
        self._masks[masks.step] = masks.masks

    def broadcast(self, plan: StepPlan) -> None:
        if self._scenario.over_wire:
            plan = wire.decode(wire.encode(plan)[wire.HEADER.size :])
        self._seed_in_slot.update((admission.slot, admission.sampling.seed) for admission in plan.admissions)
        chunks = zip(plan.slots.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True)
        positions = {self._seed_in_slot[slot]: range(start, start + count) for slot, start, count in chunks}
        assert 0 < sum(map(len, positions.values())) <= self._scenario.config.max_num_batched_tokens
        self._check_chunks(plan)
        for queued in self._queued:
            queued.append((plan, positions))
        self._unanswered.append(positions.keys())

    def compute(self, flaky_ranks: Set[int]) -> None:
        """Let each stage run its oldest plan, if it has all that this needs. They go at uneven speeds."""
        for stage in reversed(range(self.layout.stages)):
            if self.layout.stages == 1 or self._rng.random() < 0.8:
                self._compute_stage(stage, flaky_ranks)

    def _compute_stage(self, stage: int, flaky_ranks: Set[int]) -> None:
        queued, ranks = self._queued[stage], self.layout.ranks_of(stage)
        if self.faults or not queued or (stage and not self._streams[ranks[0]]):
            return
        (plan, positions), samples = queued[0], ranks == self.layout.sampling_ranks
        if samples and plan.masked and plan.step not in self._masks:
            return
        self._break_step(positions, flaky_ranks, ranks)
        for index in ranks:
            if self.faults:
                return
            rank, stream = self.ranks[index], self._streams[index].popleft() if stage else None
            try:
                if samples:
                    result = rank.run(plan, self._masks.get(plan.step), stream)
                else:
                    result, stream = rank.forward(plan, stream)
                    self._streams[index + len(ranks)].append(stream)
                self.travelling[index].append(result)
            except DigestMismatchError as error:
                assert index in self._corrupted, f"rank {index}: {error}"
                self.fail("digest", index)
        queued.popleft()

    def receive(self) -> StepResult | None:
        """Let some results arrive, and return the oldest step's once every rank has given it."""
        for travelling, arrived in zip(self.travelling, self._arrived, strict=True):
            if travelling and self._rng.random() < 0.8:
                arrived.append(travelling.popleft())
        if not all(self._arrived):
            return None
        results = [arrived.popleft() for arrived in self._arrived]
        first, *others = (results[rank] for rank in self.layout.sampling_ranks)
        assert all(other == first for other in others), f"the ranks disagree at step {first.step}"
        first = merge_results(first, results)
        self._unanswered.popleft()
        return wire.decode(wire.encode(first)[wire.HEADER.size :]) if self._scenario.over_wire else first

    def corrupt_table(self) -> None:
        """Change one entry in use. The digest must catch it before a token depends on it."""
        rank = self._rng.randrange(len(self.ranks))
        array = self.ranks[rank].tables.array
        if entries := array.reshape(-1).nonzero()[0].tolist():
            array.flat[self._rng.choice(entries)] -= 1
            self._corrupted.add(rank)

    def fail(self, kind: FaultKind, rank: int | None) -> None:
        """Break one rank, or all. The others see only a broken collective, and may be the first to say so."""
        for index in range(len(self.ranks)):
            own = rank is None or index == rank % len(self.ranks)
            self.faults.append(Fault(kind, kind, index) if own else Fault("collective", "a peer has gone", index))
        self._rng.shuffle(self.faults)

    def _check_chunks(self, plan: StepPlan) -> None:
        can_rewind = not any(isinstance(kind, OneWayKv) for kind in self._scenario.demand.kinds)
        for admission in plan.admissions:
            self._computed[admission.slot], self._admitted[admission.slot] = 0, len(admission.tokens)
        for slot, start, count in zip(plan.slots.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True):
            self.starts_inside_a_block += not self._computed[slot] and start % self._scenario.config.block_size > 0
            assert can_rewind or start >= self._computed[slot], f"position {start} is computed again"
            self._computed[slot] = start + count
            if self._seed_in_slot[slot] in self._unchunked:
                assert start + count >= self._admitted[slot] - 1, "this prefill must not be chunked"
                self.unchunked_prefills += count > 1

    def _break_step(self, positions: dict[int, range], flaky_ranks: Set[int], ranks: range) -> None:
        if self.next_symptom is not None:
            return self.fail(self.next_symptom, self._rng.randrange(len(self.ranks)))
        for rank in sorted(flaky_ranks):
            if rank % len(self.ranks) in ranks and self._rng.random() < _FLAKE_RATE:
                return self.fail("device", rank)
        if sum(map(len, positions.values())) > self._scenario.tokens_that_fit:
            self.oversized = True
            return self.fail("out_of_memory", None)
        for seed, computed in positions.items():
            poison = self._scenario.poisons.get(seed)
            here = poison is not None and (poison.rank or 0) % len(self.ranks) in ranks
            if here and poison.kind in _SYMPTOMS and poison.position in computed:
                self.culprit = seed
                return self.fail(_SYMPTOMS[poison.kind], poison.rank)
        return None
