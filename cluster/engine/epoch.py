"""Assembles one epoch's cache, scheduler and plugins, and puts their commands for the ranks in order."""

from typing import NamedTuple

from lockstep.cluster.engine.adapter_slots import AdapterSlots
from lockstep.cluster.engine.bursts import MOST_EXTRA_STEPS, Bursts
from lockstep.cluster.engine.cache.hybrid import HybridCache
from lockstep.cluster.engine.cache.kept import KeptCache
from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.cache.scores import ScoreCache
from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.grammar_masks import PendingGrammarMasks
from lockstep.cluster.engine.images import ImageChunks
from lockstep.cluster.engine.microbatches import Microbatches
from lockstep.cluster.engine.pacing import StepTimes
from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import RunningSequence
from lockstep.cluster.engine.scheduler import Scheduler
from lockstep.cluster.engine.speculation.drafts import DraftTokens
from lockstep.cluster.engine.speculation.drafts_ahead import DraftsAhead
from lockstep.cluster.protocol.request import Output
from lockstep.workers.protocol.steps import StepMasks, StepPlan, StepResult


class SequenceStart(NamedTuple):
    request_id: str
    cached_tokens: int


class _StartLog(SchedulerPlugin):
    def __init__(self) -> None:
        self.starts: list[SequenceStart] = []

    def on_start(self, running: RunningSequence) -> None:
        self.starts.append(SequenceStart(running.sequence.id, running.computed))


class Epoch:
    def __init__(self, config: EngineConfig, number: int, offered: EpochConfig, kept: KeptCache | None = None) -> None:
        self.cache = (KvCache if offered.states is None else HybridCache)(config, number, offered, kept)
        self.masks, self._log = PendingGrammarMasks(can_rewind=self.cache.can_rewind), _StartLog()
        plugins = [self.masks, self._log, ImageChunks()]
        if config.enable_lora:
            plugins.append(AdapterSlots(config.max_loras))
        if config.enable_prefix_caching:
            plugins.append(ScoreCache(config.block_size))
        self._stages = stages = offered.layout.stages
        if stages > 1:
            plugins.append(Microbatches(stages, config.max_num_batched_tokens, offered.compute_bound_decodes))
        if config.speculation is not None and self.cache.takes_drafts:
            drafts = DraftsAhead if stages > 1 and config.speculation.method != "ngram" else DraftTokens
            plugins.append(drafts(config.speculation, self.cache, stages))
        if isinstance(self.cache, HybridCache):
            plugins.append(self.cache)  # After the drafts, whose lengths it must see.
        self._times, self._paced, steps = StepTimes(), config.pace_prefills, offered.layout.max_steps_in_flight
        if config.bursts is not None and config.speculation is None and stages == 1:
            plugins.append(Bursts(steps, config.bursts, lambda: self._times.decode_s))
            steps += MOST_EXTRA_STEPS
        self.scheduler = Scheduler(config, self.cache, steps, plugins)

    def commit(self, result: StepResult, now: float) -> list[Output]:
        scheduler, stages = self.scheduler, self._stages
        counts, steps = scheduler.in_flight[0].plan.counts.tolist(), len(scheduler.in_flight)
        outputs = scheduler.commit(result)
        # Under stages, a lone stream's steps follow each other at once too, and each takes the time of all stages.
        next_is_queued, share = steps > 1 or (stages > 1 and bool(scheduler.running)), min(1, steps / stages)
        self._times.record_step(sum(counts) - len(counts), now, next_is_queued=next_is_queued, share=share)
        if self._paced:
            scheduler.tokens_a_prompt = self._times.take_tokens_a_prompt()
        return outputs

    def next_command(self, *, drop_late_masks: bool = False) -> StepPlan | StepMasks | None:
        """A step's masks go out before the next plan."""
        return self.masks.take_step_masks(drop_late=drop_late_masks) or self.scheduler.plan()

    @property
    def masks_awaited(self) -> int:
        """Count the masks that the ranks have nothing to do but wait for."""
        return self.masks.missing if len(self.scheduler.in_flight) == 1 else 0

    def take_starts(self) -> list[SequenceStart]:
        starts, self._log.starts = self._log.starts, []
        return starts
