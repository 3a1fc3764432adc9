"""Keeps every pipeline stage busy, by dealing the decodes out over as many steps as there are stages.

Only the last stage learns what it samples. So a sequence that has sampled sits out until that step is committed, and
its next plan brings the token to the first stage. The chunks of a prefill need no sample, so they do not wait.
"""

from typing import Any

import numpy as np

from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import Chunk, RunningSequence
from lockstep.workers.protocol.steps import StepPlan, StepResult


class Microbatches(SchedulerPlugin):
    """A further step hides the way through the controller. It also reads all weights again, so it must not be small."""

    def __init__(self, stages: int, step_tokens: int, compute_bound_decodes: int) -> None:
        self._stages, self._step_tokens, self._compute_bound_decodes = stages, step_tokens, compute_bound_decodes

    def allows_step(self, running: dict[str, RunningSequence], steps_in_flight: int) -> bool:
        if steps_in_flight < self._stages:
            return True
        backlogs = [each.backlog for each in running.values() if not each.awaits_sample]
        decodes = len(running) - len(backlogs) + backlogs.count(1)
        return steps_in_flight < self._count(decodes) or sum(backlogs) >= self._step_tokens

    def most_decodes(self, ready: int, awaiting_sample: int) -> int:
        """With every microbatch of this size no decode is left over, so none can starve."""
        return -(-(ready + awaiting_sample) // self._count(ready + awaiting_sample))

    def plan_fields(self, chunks: list[Chunk]) -> dict[str, Any]:
        rows = []
        for running, _, _, samples in chunks:
            tokens = running.sequence.tokens
            rows += [(running.slot, position, tokens[position]) for position in range(running.sent, len(tokens))]
            running.sent, running.awaits_sample = len(tokens), samples
        return {"new_tokens": np.array(rows, np.int32) if rows else None}

    def on_commit(self, plan: StepPlan, chunks: list[Chunk], result: StepResult) -> None:
        for running, _, _, samples in chunks:
            if samples:
                running.awaits_sample = False

    def _count(self, decodes: int) -> int:
        return self._stages + (decodes >= (self._stages + 1) * self._compute_bound_decodes)
