"""The grammar masks that a step waits for between its forward pass and its sampling.

A step is planned before the token that decides a mask is known, so the masks follow in a message of their own, and
are made while the ranks run the forward pass. No later plan goes out before them. A sequence whose mask is late is
withdrawn from the step, and sits out until the mask comes: a slow grammar delays only its own stream.
"""

from lockstep.cluster.engine.plan_writer import Chunk
from lockstep.cluster.engine.sequence import Sequence
from lockstep.workers.protocol.steps import StepMasks, StepPlan


class PendingGrammarMasks:
    def __init__(self) -> None:
        self._wanted: list[Sequence] = []
        self._epoch = self._step = 0
        self._owed: list[tuple[int, Chunk]] = []
        self._made: dict[int, bytes] = {}

    @property
    def is_owed(self) -> bool:
        return bool(self._owed)

    @property
    def count(self) -> int:
        return len(self._owed)

    def want(self, sequence: Sequence) -> None:
        self._wanted.append(sequence)

    def take_wanted(self) -> list[Sequence]:
        """Return the sequences whose `mask` someone must now make."""
        wanted, self._wanted = self._wanted, []
        return wanted

    def owe(self, plan: StepPlan, chunks: list[Chunk]) -> None:
        self._epoch, self._step = plan.epoch, plan.step
        self._owed, self._made = [(index, chunks[index]) for index in plan.masked or ()], {}

    def pay(self, *, give_up: bool = False) -> StepMasks | None:
        """Return the masks if all have been made. Give up on the others only when the step before has committed."""
        if not self.is_owed:
            return None
        while self._owed:
            index, (lease, start, size, _) = self._owed[-1]
            sequence = lease.sequence
            if sequence.mask is not None and len(sequence.tokens) == start + size:
                self._made[index] = sequence.mask
            elif not lease.ended:
                if not give_up:
                    return None
                assert lease.steps_in_flight == 1, "a mask was given up before its last token was known"
                lease.planned, lease.known = lease.planned - 1, lease.known - 1
                lease.withdrawn = lease.needs_mask_first = True
            self._owed.pop()
        return StepMasks(self._epoch, self._step, self._made)
