"""A sequence while it runs, and its part in each step."""

from dataclasses import dataclass
from typing import NamedTuple

from lockstep.cluster.engine.sequence import Sequence


@dataclass(eq=False, slots=True)
class BlockAllocation:
    """The blocks that one running sequence holds. Only `KvCache` changes it."""

    tables: list[list[int]]
    """For each cache group. All are of one length, and hold the null block where their kind needs none."""
    capacity: int
    """Tokens that `tables` reach to."""
    committed: int
    """Full blocks whose step has committed."""


@dataclass(eq=False, slots=True)
class RunningSequence:
    """The owner of a sequence's progress. It ends at a finish, a preemption or the end of the epoch.

    `computed` catches up with `known`. Both count as if the steps in flight were done.
    """

    sequence: Sequence
    slot: int
    blocks: BlockAllocation
    end: int
    """The sequence's own, or as far as this epoch's cache can take it."""
    known: int
    """Tokens that the ranks hold."""
    computed: int
    """Tokens that are in the cache."""
    steps_in_flight: int = 0
    void_steps: int = 0
    """Of the steps in flight, how many were planned before a rewind. Their results are dropped."""
    paused: bool = False
    """It must not sample, so it stops before its last known token."""
    awaits_sample: bool = False
    """Under pipeline stages: its last known token is still being sampled, so the first stage cannot have it."""
    sent: int = 0
    """Under pipeline stages: the tokens that the first stage has been sent."""
    ended: bool = False
    rewound_at: int = 0
    """What `known` was at its latest rewind. Until it samples again, it counts as a decode whatever its backlog."""

    @property
    def backlog(self) -> int:
        """Count the tokens that could be computed now. A sequence's last token never needs to be."""
        known = self.known - (self.paused or self.awaits_sample)
        return (known if known < self.end else self.end - 1) - self.computed

    @property
    def prefill_size(self) -> int:
        """Count the known tokens that did not come from the cache when the sequence first started."""
        return self.known - (self.sequence.cached_tokens or 0)

    def advance(self, size: int) -> "Chunk":
        """Put `size` more tokens into a step. If they reach the last known token, the step samples the next."""
        start = self.computed
        self.computed = computed = start + size
        if samples := computed >= self.known:
            self.known = computed + 1
        self.steps_in_flight += 1
        return tuple.__new__(Chunk, (self, start, size, samples))  # Twice as fast as `Chunk(...)`.

    def rewind(self, computed: int | None = None) -> None:
        """Take back all that was planned beyond the sequence's own tokens, and go on from `computed` or its last."""
        self.known = self.rewound_at = len(self.sequence.tokens)
        self.computed = self.known - 1 if computed is None else computed
        self.void_steps = self.steps_in_flight


class Chunk(NamedTuple):
    """One sequence's part in one step."""

    running: RunningSequence
    start: int
    size: int
    samples: bool


Batch = list[tuple[RunningSequence, int]]
"""A step that is being planned: how many tokens each sequence will compute."""
