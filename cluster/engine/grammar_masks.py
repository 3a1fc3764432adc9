"""The grammar masks that a step waits for between its forward pass and its sampling.

A step is planned before the token that decides a mask is known, so the masks follow in a message of their own, and
are made while the ranks run the forward pass. No later plan goes out before them. A sequence whose mask is late is
rewound, and pauses until the mask comes: a slow grammar delays only its own stream.
"""

from typing import Any

from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import Chunk, RunningSequence
from lockstep.cluster.engine.sequence import Sequence
from lockstep.workers.protocol.steps import StepMasks, StepPlan, StepResult


class PendingGrammarMasks(SchedulerPlugin):
    def __init__(self, *, can_rewind: bool) -> None:
        """If the cache cannot be rewound, no step is planned before its masks are there."""
        self._can_rewind = can_rewind
        self._unrequested: list[Sequence] = []
        self._epoch = self._step = 0
        self._missing: list[tuple[int, Chunk]] = []
        """The chunks of the newest step that still lack a mask, with their indexes in its plan."""
        self._ready: dict[int, bytes] = {}

    @property
    def missing(self) -> int:
        return len(self._missing)

    def take_requests(self) -> list[Sequence]:
        """Return the sequences whose next mask must now be made."""
        sequences, self._unrequested = self._unrequested, []
        return sequences

    def take_step_masks(self, *, drop_late: bool = False) -> StepMasks | None:
        """Return the newest step's masks once all are made. Drop late ones only when that step is alone in flight."""
        if not self._missing:
            return None
        while self._missing:
            index, (running, start, size, _) = self._missing[-1]
            sequence = running.sequence
            if sequence.mask is not None and len(sequence.tokens) == start + size:
                self._ready[index] = sequence.mask
            elif not running.ended:
                if not drop_late:
                    return None
                assert running.steps_in_flight == 1, "a mask was dropped before its last token was known"
                running.rewind()
                running.paused = True
            self._missing.pop()
        return StepMasks(self._epoch, self._step, self._ready)

    def on_start(self, running: RunningSequence) -> None:
        if running.sequence.has_grammar and running.sequence.mask is None:
            running.paused = True  # The first mask waits for the grammar to compile.
            self._unrequested.append(running.sequence)

    def allows_step(self, running: dict[str, RunningSequence], steps_in_flight: int) -> bool:
        return not self._missing

    def plan_fields(self, chunks: list[Chunk]) -> dict[str, Any]:
        masked = [index for index, chunk in enumerate(chunks) if chunk[0].sequence.has_grammar and chunk.samples]
        return {"masked": masked or None}

    def on_plan(self, plan: StepPlan, chunks: list[Chunk]) -> None:
        self._epoch, self._step = plan.epoch, plan.step
        self._missing, self._ready = [(index, chunks[index]) for index in plan.masked or ()], {}
        for _, chunk in () if self._can_rewind else self._missing:
            chunk.running.paused = True

    def on_commit(self, plan: StepPlan, chunks: list[Chunk], result: StepResult) -> None:
        for index in plan.masked or ():
            running, start, size, _ = chunks[index]
            if not running.ended and len(running.sequence.tokens) > start + size:
                self._unrequested.append(running.sequence)
