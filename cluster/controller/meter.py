"""A controller's counts of its own steps and sequences."""

from collections.abc import Iterable

from lockstep.cluster.controller.requests import RequestRecord, RequestTable
from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.epoch import SequenceStart
from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.snapshot import MetricsSnapshot
from lockstep.cluster.metrics.tally import Tally
from lockstep.cluster.protocol.messages import GroupStatus
from lockstep.cluster.protocol.request import Output
from lockstep.workers.protocol.steps import StepPlan, StepResult


class GroupMeter:
    """Watches an engine from outside. A sequence is timed once, however often it is preempted or recovered."""

    def __init__(self, config: EngineConfig, ranks_wanted: int, sequences: RequestTable) -> None:
        """`sequences` is the controller's own table."""
        self.tally = Tally()
        self._config, self._ranks_wanted = config, ranks_wanted
        self._sequences = sequences
        self._steps: dict[int, tuple[StepPlan, float]] = {}
        """Each step in flight, and when it was sent."""
        self._epoch = 0
        self._last_result = 0.0

    def planned(self, plan: StepPlan, starts: Iterable[SequenceStart], now: float) -> None:
        if plan.epoch != self._epoch:
            self._epoch, self._steps = plan.epoch, {}
        self._steps[plan.step] = plan, now
        if plan.drafts:
            self.tally.add(catalog.DRAFTS, len(plan.drafts))
            self.tally.add(catalog.DRAFT_TOKENS, sum(map(len, plan.drafts.values())))
        for request_id, cached_tokens in starts:
            record = self._sequences.get(request_id)
            if record is not None and record.scheduled is None:
                record.scheduled = now
                self.tally.observe(catalog.QUEUE_TIME, now - record.arrived)
                if self._config.enable_prefix_caching:
                    self.tally.add(catalog.CACHE_QUERIES, len(record.request.tokens))
                    self.tally.add(catalog.CACHE_HITS, cached_tokens)

    def stepped(self, result: StepResult, now: float, *, is_canary: bool) -> None:
        """A step is sent while the one before it runs, so its time starts when that one ends."""
        if result.epoch != self._epoch or result.step not in self._steps:
            return
        plan, sent = self._steps.pop(result.step)
        for index in plan.drafts or ():
            self.tally.add(catalog.ACCEPTED_TOKENS, len(result.tokens[index]) - 1)
        if not is_canary:  # That one also compiles kernels.
            self.tally.observe(catalog.STEP_TIME, now - max(sent, self._last_result))
            self.tally.observe(catalog.STEP_TOKENS, sum(plan.counts.tolist()))
        self._last_result = now

    def produced(self, outputs: list[Output], now: float) -> None:
        """The one loop that runs for every token. Most outputs follow the same step, and are observed together."""
        generated = 0
        following: dict[float, int] = {}
        for output in outputs:
            record = self._sequences.get(output.id)
            if record is None:
                continue
            if count := len(output.tokens):
                scored = record.request.prompt_len - output.position
                generated += count if scored <= 0 else max(0, count - scored)
                if (last := record.last_output) is None:
                    self._note_first_output(record, output, now)
                elif scored < 0:
                    following[last] = following.get(last, 0) + 1
                record.last_output = now
            elif output.pooled is not None:
                self._note_first_output(record, output, now)
                record.last_output = now
            if output.finish_reason or output.error:
                self.left(record)
        self.tally.add(catalog.GENERATION_TOKENS, generated)
        for last, count in following.items():
            self.tally.observe(catalog.INTER_TOKEN, now - last, count)

    def left(self, record: RequestRecord) -> None:
        if record.scheduled is not None and record.last_output is not None:
            self.tally.observe(catalog.DECODE_TIME, record.last_output - record.first_output)
            self.tally.observe(catalog.INFERENCE_TIME, record.last_output - record.scheduled)

    def snapshot(self, status: GroupStatus) -> MetricsSnapshot:
        """Return the counts as they are. They are not copied, so send them at once."""
        tally, config = self.tally, self._config
        tally.set(catalog.RUNNING, status.running)
        tally.set(catalog.WAITING, status.waiting)
        tally.set(catalog.KV_USAGE, status.kv_blocks_in_use / max(1, status.kv_blocks_total))
        tally.set(catalog.RANKS, len(status.ranks))
        tally.set(catalog.RANKS_WANTED, self._ranks_wanted)
        tally.set(catalog.SPARES, status.spares)
        tally.set(catalog.PREEMPTIONS, status.preemptions)
        tally.set(catalog.RECOVERIES, status.recoveries)
        cache = {
            "block_size": str(config.block_size),
            "enable_prefix_caching": str(config.enable_prefix_caching),
            "num_gpu_blocks": str(status.kv_blocks_total),
        }
        return MetricsSnapshot(tally, config.max_model_len, cache)

    def _note_first_output(self, record: RequestRecord, output: Output, now: float) -> None:
        request, record.first_output = record.request, now
        if record.scheduled is not None:
            self.tally.observe(catalog.PREFILL_TIME, now - record.scheduled)
        # A sequence that had outputs on another group had its prompt counted there.
        if len(request.tokens) == request.prompt_len and request.score_from in (None, 1):
            self.tally.add(catalog.PROMPT_TOKENS, request.prompt_len)
            self.tally.add(catalog.CACHED_TOKENS, output.cached_tokens)
