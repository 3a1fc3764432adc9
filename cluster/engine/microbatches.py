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
    def __init__(self, stages: int, step_tokens: int) -> None:
        self._stages, self._step_tokens = stages, step_tokens

    def allows_step(self, running: dict[str, RunningSequence], steps_in_flight: int) -> bool:
        """Each step reads all of the weights, so one more than the stages can work on must be a full one."""
        return steps_in_flight < self._stages or sum([each.backlog for each in running.values()]) >= self._step_tokens

    def most_decodes(self, ready: int, awaiting_sample: int) -> int:
        """With a step of this size in each stage no decode is left over, so none can starve."""
        return -(-(ready + awaiting_sample) // self._stages)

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
