"""One rank's side of a step: apply the plan, check the tables, run the model, and report the tokens."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.backends import BACKENDS
from workers.backends.interface import Backend, PendingPicks, RankContext
from workers.batch import LOGIT_ROW, NON_FINITE, Batch, LogitRows, expand_runs
from workers.block_tables import blocks_for
from workers.errors import DigestMismatchError
from workers.loading.hub import fetch_description, fetch_weights
from workers.loading.opening import open_weights
from workers.masking import Masking
from workers.messages import Admission, Placement, Progress, StepPlan, StepResult, WorkerConfig
from workers.models.families import read_spec
from workers.sampling import Logprobs, position_keys, sequence_key, until_wrong_guess
from workers.watch import Watch


class ForwardedStep(NamedTuple):
    """A step whose tokens have yet to be picked."""

    plan: StepPlan
    digest: int


@dataclass(frozen=True)
class LaunchedStep:
    """A step that the device may still be running."""

    plan: StepPlan
    digest: int
    rows: LogitRows
    rows_per_sequence: NDArray[np.int32]
    picks: PendingPicks


class Runner:
    """Runs plans on one shard. It does no I/O once loaded."""

    def __init__(
        self,
        config: WorkerConfig,
        placement: Placement,
        watch: Watch,
        report: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self.context = context = _context(config, placement, watch)
        spec, shard = context.spec, context.shard
        weights = open_weights(config, spec, shard, context.threads, report)
        self.backend = _backend_class(config)(context, weights)
        self._known = np.zeros(config.max_num_seqs, np.int32)
        self._score_from = np.zeros(config.max_num_seqs, np.int32)
        self._logprobs = np.zeros(config.max_num_seqs, np.int32)
        self._keys = np.zeros(config.max_num_seqs, np.uint64)
        self._masking = Masking(config.max_num_seqs, spec.vocab_size)

    @classmethod
    def warm(cls, config: WorkerConfig) -> None:
        if config.load_format != "dummy":
            fetch_weights(config.model, config.load_format)
        _backend_class(config).warm(_context(config, Placement(threads=1), Watch()))

    def launch(self, plan: StepPlan) -> LaunchedStep:
        return self.pick(self.forward(plan), {})

    def forward(self, plan: StepPlan) -> ForwardedStep:
        for admission in plan.admissions:
            self._admit(admission)
        for index, guess in (plan.guesses or {}).items():
            self.backend.write_tokens(int(plan.slots[index]), int(plan.starts[index]) + 1, np.array(guess, np.int32))
        self.backend.edit_tables(plan.table_edits)
        ends = plan.starts + plan.counts
        digest = self.backend.digest_tables(plan.slots, blocks_for(int(ends.max()), self.context.config.block_size))
        if digest != plan.digest:
            raise DigestMismatchError(
                f"at step {plan.step} its block tables digest to {digest:016x}, not {plan.digest:016x}"
            )
        self.backend.forward(Batch.of(plan.slots, plan.starts, plan.counts))
        return ForwardedStep(plan, digest)

    def pick(self, step: ForwardedStep, grammar_masks: Mapping[int, bytes]) -> LaunchedStep:
        rows, rows_per_sequence = self._logit_rows(step.plan)
        masks = self._masking.apply(rows, rows_per_sequence, grammar_masks)
        return LaunchedStep(step.plan, step.digest, rows, rows_per_sequence, self.backend.pick(rows, masks))

    def finish(self, step: LaunchedStep) -> StepResult:
        picks = step.picks.wait()
        picked, wanted = picks["token"].tolist(), step.rows["logprobs"].tolist()
        result = StepResult(step.plan.epoch, step.plan.step, step.digest, [], {}, [])
        first, guesses = 0, step.plan.guesses or {}
        for index, count in enumerate(step.rows_per_sequence.tolist()):
            tokens = picked[first : first + count]
            if index in guesses:
                tokens = until_wrong_guess(tokens, guesses[index])
            result.tokens.append(tokens)
            if NON_FINITE in tokens:
                result.non_finite.append(index)
            elif count and wanted[first] >= 0 and self.context.placement.rank == 0:
                result.logprobs[index] = [_logprobs(pick, wanted[first]) for pick in picks[first : first + len(tokens)]]
            first += count
        return result

    def _admit(self, admission: Admission) -> None:
        slot, logprobs = admission.slot, admission.sampling.logprobs
        self._known[slot] = len(admission.tokens)
        self._score_from[slot] = admission.score_from or len(admission.tokens)
        self._logprobs[slot] = -1 if logprobs is None else min(logprobs, self.context.spec.vocab_size)
        self._keys[slot] = sequence_key(admission.sampling)
        self._masking.admit(admission)
        self.backend.admit(admission)

    def _logit_rows(self, plan: StepPlan) -> tuple[LogitRows, NDArray[np.int32]]:
        """List the rows that predict a prompt token to be scored or a token to be sampled."""
        known, ends = self._known[plan.slots], plan.starts + plan.counts
        first = np.maximum(plan.starts + 1, self._score_from[plan.slots])
        last = np.where(plan.samples, ends, np.minimum(ends, known - 1))
        counts = np.maximum(last - first + 1, 0)
        positions, slots = expand_runs(first, counts), plan.slots.repeat(counts)
        rows = np.zeros(len(positions), LOGIT_ROW)
        rows["row"] = positions + (plan.counts.cumsum() - ends - 1).repeat(counts)
        rows["slot"] = slots
        rows["position"] = positions
        rows["scored"] = positions < self._known[slots]
        rows["logprobs"] = self._logprobs[slots]
        rows["key"] = position_keys(self._keys[slots], positions)
        return rows, counts


def _context(config: WorkerConfig, placement: Placement, watch: Watch) -> RankContext:
    return RankContext(config, placement, read_spec(fetch_description(config.model)), watch)


def _backend_class(config: WorkerConfig) -> type[Backend]:
    backend_class: type[Backend] = pkgutil.resolve_name(BACKENDS[config.backend])
    return backend_class


def _logprobs(pick: np.void, count: int) -> Logprobs:
    return Logprobs(float(pick["logprob"]), pick["top_ids"][:count].tolist(), pick["top_logprobs"][:count].tolist())
