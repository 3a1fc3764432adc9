"""Speculative decoding: adds draft tokens to a step, and takes back those that the model rejects."""

from typing import Any
from weakref import WeakKeyDictionary

from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.config import Speculation
from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import Batch, Chunk, RunningSequence
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.engine.speculation.drafter import DrafterProposer
from lockstep.cluster.engine.speculation.ngram import NgramProposer
from lockstep.workers.protocol.steps import StepPlan, StepResult


class DraftTokens(SchedulerPlugin):
    """Draft tokens follow a token that the controller has seen.

    With one stage, a step that has them is therefore alone in flight. With several, every decode follows such a token.
    """

    def __init__(self, config: Speculation, cache: KvCache, stages: int = 1) -> None:
        self._config, self._cache, self._stages = config, cache, stages
        self._proposers: WeakKeyDictionary[Sequence, NgramProposer | DrafterProposer] = WeakKeyDictionary()
        self._may_draft, self._drafting_steps = False, 0
        """The second counts those in flight."""
        self._proposed: dict[RunningSequence, list[int]] = {}
        self._taken: dict[int, list[int]] = {}
        """Both are for the step that is being planned. The second is by index in it."""

    def on_start(self, running: RunningSequence) -> None:
        if not running.sequence.has_grammar:
            proposer = NgramProposer if self._config.method == "ngram" else DrafterProposer
            self._proposers[running.sequence] = proposer(self._config)

    def allows_step(self, running: dict[str, RunningSequence], steps_in_flight: int) -> bool:
        if self._stages == 1 and self._drafting_steps:
            return False
        self._may_draft = len(running) <= self._config.max_sequences * self._stages
        candidates = [each for each in running.values() if _is_decoding(each)] if self._may_draft else ()
        self._proposed = {each: draft for each in candidates if (draft := self._draft(each))}
        return not (self._stages == 1 and self._proposed and steps_in_flight)

    def extend_batch(self, batch: Batch, spare_tokens: int) -> None:
        for index, (running, size) in enumerate(batch if self._proposed else ()):
            if draft := self._proposed.get(running, [])[:spare_tokens]:
                batch[index] = running, size + len(draft)
                if self._cache.has_room_for(batch):
                    self._taken[index] = draft
                    spare_tokens -= len(draft)
                else:
                    batch[index] = running, size

    def plan_fields(self, chunks: list[Chunk]) -> dict[str, Any]:
        drafts, self._taken = self._taken, {}
        self._drafting_steps += bool(drafts)
        return {"drafts": drafts or None}

    def on_commit(self, plan: StepPlan, chunks: list[Chunk], result: StepResult) -> None:
        self._drafting_steps -= bool(plan.drafts)
        for index, draft in (plan.drafts or {}).items():
            if not (running := chunks[index].running).ended:
                accepted = len(result.tokens[index]) - 1
                self._proposers[running.sequence].learn(len(draft), accepted, len(running.sequence.tokens))
                self._cache.rewind(running)

    def _draft(self, running: RunningSequence) -> list[int]:
        return self._ask_proposer(running)

    def _ask_proposer(self, running: RunningSequence) -> list[int]:
        if (proposer := self._proposers.get(running.sequence)) is None:
            return []
        return proposer.propose(running.sequence.tokens)[: max(0, running.end - running.known - 1)]


def _is_decoding(running: RunningSequence) -> bool:
    return running.backlog == 1 and running.sequence.next_position > running.sequence.request.prompt_len
