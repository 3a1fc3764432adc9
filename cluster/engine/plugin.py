"""How a feature takes part in scheduling without a branch in the scheduler."""

from collections.abc import Iterable
from typing import Any

from lockstep.cluster.engine.running import Batch, Chunk, RunningSequence
from lockstep.cluster.engine.sequence import Sequence
from lockstep.workers.protocol.steps import StepPlan, StepResult


class SchedulerPlugin:
    """The scheduler calls these in the order in which they stand. Each does nothing unless it is overridden."""

    def next_to_start(self, head: Sequence, waiting: Iterable[Sequence]) -> Sequence:
        """Return the head of the queue, or one that is to pass it, as this plugin will not let the head start yet."""
        return head

    def may_start(self, sequence: Sequence) -> bool:
        """Return whether the head of the queue may look its prefix up and start. Nothing overtakes it meanwhile."""
        return True

    def on_start(self, running: RunningSequence) -> None:
        """A sequence has been given a slot."""

    def allows_step(self, running: dict[str, RunningSequence], steps_in_flight: int) -> bool:
        """Return whether the next step may be planned now."""
        return True

    def most_decodes(self, ready: int, awaiting_sample: int) -> int:
        """Return how many of the decodes that are `ready` the step may take."""
        return ready

    def extend_batch(self, batch: Batch, spare_tokens: int) -> None:
        """Change the sizes in `batch` in place, within the spare tokens and the free blocks."""

    def plan_fields(self, chunks: list[Chunk]) -> dict[str, Any]:
        """Return the fields of the `StepPlan` that this feature sets."""
        return {}

    def on_plan(self, plan: StepPlan, chunks: list[Chunk]) -> None:
        """The plan is about to go to the ranks."""

    def complete_result(self, chunks: list[Chunk], result: StepResult) -> None:
        """Add to a result, in place, what the ranks were spared."""

    def on_commit(self, plan: StepPlan, chunks: list[Chunk], result: StepResult) -> None:
        """The sequences have taken the step's tokens. Some may have ended."""
