"""The ranks' drafter under pipeline stages. It lives in the last stage, and the first needs its tokens.

So it drafts as a step ends, for the step to come, and its drafts travel with the samples through the controller.
"""

from typing import Any

from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.config import Speculation
from lockstep.cluster.engine.running import Chunk, RunningSequence
from lockstep.cluster.engine.speculation.drafts import DraftTokens
from lockstep.workers.protocol.steps import StepPlan, StepResult


class DraftsAhead(DraftTokens):
    def __init__(self, config: Speculation, cache: KvCache, stages: int) -> None:
        super().__init__(config, cache, stages)
        self._drafted: dict[RunningSequence, list[int]] = {}
        """Each follows its sequence's last token."""

    def plan_fields(self, chunks: list[Chunk]) -> dict[str, Any]:
        """The drafter's cache follows the model's blocks, so the step holds those that the drafts will reach."""
        sizes = {}
        for index, (running, _, _, samples) in enumerate(chunks):
            self._drafted.pop(running, None)
            size = len(self._ask_proposer(running)) if samples and self._may_draft else 0
            if size and self._cache.reserve(running, running.known + size):
                sizes[index] = size
        return super().plan_fields(chunks) | {"next_drafts": sizes or None}

    def on_commit(self, plan: StepPlan, chunks: list[Chunk], result: StepResult) -> None:
        super().on_commit(plan, chunks, result)
        self._drafted = {running: draft for running, draft in self._drafted.items() if not running.ended}
        for index in plan.next_drafts or ():
            if not (running := chunks[index].running).ended:
                self._cache.trim(running)
                self._drafted[running] = (result.next_drafts or {}).get(index, [])

    def _draft(self, running: RunningSequence) -> list[int]:
        return self._drafted.get(running, [])
