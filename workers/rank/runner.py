"""One rank's side of a step: apply the plan, check the tables, run the model, and report the tokens."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from lockstep.workers.adapters.slots import AdapterSlots
from lockstep.workers.backends import BACKENDS
from lockstep.workers.backends.interface import Backend, PendingSamples, RankContext
from lockstep.workers.batch import LOGIT_ROW, NON_FINITE, PACKED_LOGIT_ROW, Batch, LogitRows
from lockstep.workers.drafting.backend import DraftingBackend, draft_model_contexts
from lockstep.workers.errors import DigestMismatchError
from lockstep.workers.kernel_check.launch import check_kernels
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.memory.interface import Memory
from lockstep.workers.ops.lora import ADAPTER_CHOICES
from lockstep.workers.planning.precision import check_cache_dtype
from lockstep.workers.planning.rank_check import require_rank_room
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import KernelFailure, LoadProgress, Placement
from lockstep.workers.protocol.sampling import Logprobs, position_key, sequence_key, until_rejected
from lockstep.workers.protocol.steps import Admission, StepPlan, StepResult
from lockstep.workers.rank.masking import Masking
from lockstep.workers.rank.peers import Peers
from lockstep.workers.rank.pooling import PoolingSteps
from lockstep.workers.rank.stage_edges import StageEdges
from lockstep.workers.specs.stages import stage_specs
from lockstep.workers.watch import Watch

_NO_ROWS = np.zeros(0, LOGIT_ROW)


class _Slot(NamedTuple):
    known: int
    score_from: int
    logprobs: int
    key: int


class ForwardedStep(NamedTuple):
    """A step whose tokens have yet to be sampled."""

    plan: StepPlan
    digest: int
    failed: dict[int, str] | None = None


@dataclass(frozen=True)
class LaunchedStep:
    """A step that the device may still be running."""

    plan: StepPlan
    digest: int
    rows: LogitRows
    rows_per_sequence: list[int]
    samples: PendingSamples
    failed: dict[int, str] | None = None
    next_drafts: dict[int, list[int]] | None = None


class Runner:
    """Runs plans on one shard. Once loaded, it reads no files but adapters'.

    A step keeps to plain integers. On a CPU the weights have just passed through every cache, and then each
    different call into NumPy costs as much as a dozen sequences do here.
    """

    def __init__(
        self,
        config: WorkerConfig,
        placement: Placement,
        watch: Watch,
        report: Callable[[LoadProgress], None] = lambda _: None,
        memory: Memory | None = None,
    ) -> None:
        whole = _context(config, placement, watch)
        check_cache_dtype(whole.spec, config.kv_cache_dtype)
        require_rank_room(whole.spec, config, placement)
        spec = stage_specs(whole.spec, config)[placement.stage]
        self.context = context = replace(whole, spec=spec, memory=memory or Memory())
        self.peers = Peers(context)
        self.backend = self._load_backend(report)
        drafts = config.drafter and spec.is_last_stage
        self._drafting = DraftingBackend(context, self.backend, report) if drafts else None
        self.backend = cast(Backend, self._drafting or self.backend)
        self._reports_logprobs = placement.rank == 0
        self._slots: dict[int, _Slot] = {}
        self._masking = Masking(config.max_num_seqs, context.spec.vocab_size)
        self._stage = StageEdges(self.backend, self.peers) if config.stages > 1 else None
        self._pooling = PoolingSteps(config, spec, self.backend.model.classifier) if config.pools else None
        self._adapters = None
        if config.enable_lora:
            self._adapters = AdapterSlots(context.spec, context.shard, config.max_loras, self.backend.write_adapter)

    @classmethod
    def warm(cls, config: WorkerConfig) -> None:
        context = _context(config, Placement(threads=1), Watch())
        for each in (context, *draft_model_contexts(context)):
            _backend_class(config).warm(each)

    @classmethod
    def check_kernels(cls, config: WorkerConfig, placement: Placement) -> list[KernelFailure]:
        context = _context(config, placement, Watch())
        return [failure for each in (context, *draft_model_contexts(context)) for failure in check_kernels(each)]

    def launch(self, plan: StepPlan) -> LaunchedStep:
        return self.sample(self.forward(plan), {})

    def forward(self, plan: StepPlan) -> ForwardedStep:
        for admission in plan.admissions:
            self._admit(admission)
        self.backend.edit_tables(plan.table_edits)
        digest = self.backend.digest_tables(plan.slots, blocks_for(plan.longest, self.context.config.block_size))
        if digest != plan.digest:
            raise DigestMismatchError(
                f"at step {plan.step} its block tables digest to {digest:016x}, not {plan.digest:016x}"
            )
        if plan.new_tokens is not None and self.context.spec.is_first_stage:
            self.backend.put_tokens(plan.new_tokens)
        if self._drafting is not None:
            plan = self._drafting.drafter.fill(plan)
        for index, draft in (plan.drafts or {}).items():
            self.backend.write_tokens(int(plan.slots[index]), int(plan.starts[index]) + 1, np.array(draft, np.int32))
        batch, failed = Batch(plan.slots, plan.starts, plan.counts, plan.images), None
        if self._adapters:
            self._adapters.load(plan)
            batch.inputs[ADAPTER_CHOICES], failed = self._adapters.choices(plan), self._adapters.failures(plan) or None
        if self._pooling:
            batch.inputs.update(self._pooling.inputs(batch.token_slots, batch.positions))
        (self._stage or self.backend).forward(batch)
        return ForwardedStep(plan, digest, failed)

    def sample(self, step: ForwardedStep, grammar_masks: Mapping[int, bytes]) -> LaunchedStep:
        if not self.context.spec.is_last_stage:  # It has no rows, but a device still vouches for its tables.
            return LaunchedStep(step.plan, step.digest, _NO_ROWS, [], self.backend.sample(_NO_ROWS), step.failed)
        if self._pooling:
            pooled = self.backend.pool(step.plan.counts)
            return LaunchedStep(step.plan, step.digest, _NO_ROWS, [], pooled, step.failed)
        rows, rows_per_sequence = self._logit_rows(step.plan)
        masks = self._masking.apply(rows, rows_per_sequence, grammar_masks)
        samples = self.backend.sample(rows, masks)
        launched = LaunchedStep(step.plan, step.digest, rows, rows_per_sequence, samples, step.failed)
        if step.plan.next_drafts and self._drafting:  # Now, as the next pass will overwrite the hidden states.
            return replace(launched, next_drafts=self._drafting.drafter.draft_ahead(step.plan, self.finish(launched)))
        return launched

    def finish(self, step: LaunchedStep) -> StepResult:
        samples = step.samples.wait()
        result = StepResult(
            step.plan.epoch, step.plan.step, step.digest, [], {}, [], failed=step.failed, next_drafts=step.next_drafts
        )
        if self._pooling and self.context.spec.is_last_stage:
            pooled = self._pooling.complete(result, step.plan, samples) if self._reports_logprobs else None
            return replace(result, tokens=[[] for _ in samples], pooled=pooled)
        sampled, wanted = samples["token"].tolist(), step.rows["logprobs"].tolist()
        first, drafts = 0, step.plan.drafts or {}
        for index, count in enumerate(step.rows_per_sequence):
            tokens = sampled[first : first + count]
            if index in drafts:
                tokens = until_rejected(tokens, drafts[index])
            result.tokens.append(tokens)
            if NON_FINITE in tokens:
                result.non_finite.append(index)
            elif count and wanted[first] >= 0 and self._reports_logprobs:
                result.logprobs[index] = [
                    _logprobs(sample, wanted[first]) for sample in samples[first : first + len(tokens)]
                ]
            first += count
        return result

    def _load_backend(self, report: Callable[[LoadProgress], None]) -> Backend:
        context, config = self.context, self.context.config
        weights, stored = context.open_weights(context.spec, report)
        return _backend_class(config)(replace(context, spec=stored), weights)

    def _admit(self, admission: Admission) -> None:
        known, logprobs = len(admission.tokens), admission.sampling.logprobs
        logprobs = -1 if logprobs is None else min(logprobs, self.context.spec.vocab_size)
        key = int(sequence_key(admission.sampling))
        self._slots[admission.slot] = _Slot(known, admission.score_from or known, logprobs, key)
        self._masking.admit(admission)
        if self._pooling:
            self._pooling.admit(admission)
        self.backend.admit(admission)

    def _logit_rows(self, plan: StepPlan) -> tuple[LogitRows, list[int]]:
        """List the rows that predict a prompt token to be scored or a token to be sampled."""
        packed, rows_per_sequence, row, pack = bytearray(), [], -1, PACKED_LOGIT_ROW.pack
        runs = zip(plan.slots.tolist(), plan.starts.tolist(), plan.counts.tolist(), plan.samples.tolist(), strict=True)
        for index, (slot, start, count, samples) in enumerate(runs):
            known, score_from, logprobs, key = self._slots[slot]
            end = start + count + 1
            positions = range(score_from if score_from > start else start + 1, end if samples else min(end, known))
            if count > 1 and start + 1 >= known:  # Tokens that it has sampled may be computed again.
                positions = positions[-1 - len((plan.drafts or {}).get(index, ())) :]
            for position in positions:
                scored = position < known
                noise = 0 if scored else position_key(key, position)
                packed += pack(row + position - start, slot, position, scored, logprobs, noise, 0)
            rows_per_sequence.append(len(positions))
            row += count
        return np.ndarray(len(packed) // LOGIT_ROW.itemsize, LOGIT_ROW, packed), rows_per_sequence


def _context(config: WorkerConfig, placement: Placement, watch: Watch) -> RankContext:
    return RankContext(config, placement, fetch_spec(config.model), watch)


def _backend_class(config: WorkerConfig) -> type[Backend]:
    backend_class: type[Backend] = pkgutil.resolve_name(BACKENDS[config.backend])
    return backend_class


def _logprobs(sample: np.void, count: int) -> Logprobs:
    return Logprobs(
        float(sample["logprob"]), sample["top_ids"][:count].tolist(), sample["top_logprobs"][:count].tolist()
    )
