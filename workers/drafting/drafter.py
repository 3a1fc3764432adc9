"""What both kinds of drafter do: follow the model's slots and tables, and run passes on a back end of their own.

A drafter samples with the sequence's own parameters and noise. So where its probabilities are near the model's it draws
the very same token, at any temperature. Whatever it draws, the model's samples decide the text.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lockstep.workers.backends.interface import Backend, PendingSamples, RankContext
from lockstep.workers.batch import LOGIT_ROW, PACKED_LOGIT_ROW, Batch
from lockstep.workers.protocol.sampling import position_key, sequence_key
from lockstep.workers.protocol.steps import TO_BE_DRAFTED, Admission, StepPlan, StepResult


class Run(NamedTuple):
    """One sequence's part in one of the drafter's passes."""

    slot: int
    start: int
    size: int
    samples: bool = False

    @property
    def end(self) -> int:
        return self.start + self.size


class Drafter(ABC):
    """Its passes follow from the epoch's plans alone, so every rank makes the same ones."""

    shift = 0
    """Its slots hold, at each position, the model's token from so many positions later."""

    def __init__(self, context: RankContext, backend: Backend, model: Backend, table: int) -> None:
        """`table` is the one of the model's block tables that it follows."""
        self.backend, self._context, self._model, self._table = backend, context, model, table
        self._keys: dict[int, int] = {}
        self._pending: list[tuple[list[int], PendingSamples]] = []
        """The passes of this step that have sampled, each with its rows' slots."""

    def start_epoch(self) -> None:
        self._pending = []

    def fill(self, plan: StepPlan) -> StepPlan:
        """Return the plan with tokens in the places that it leaves for drafts. The model's pass comes next."""
        slots, starts = plan.slots.tolist(), plan.starts.tolist()
        places = {index: draft for index, draft in (plan.drafts or {}).items() if TO_BE_DRAFTED in draft}
        self._draft(plan, {slots[index]: Run(slots[index], starts[index], len(each)) for index, each in places.items()})
        drafted: defaultdict[int, list[int]] = defaultdict(list)
        pending, self._pending = self._pending, []
        for sampled_slots, samples in pending:
            for slot, token in zip(sampled_slots, samples.wait()["token"].tolist(), strict=True):
                drafted[slot].append(max(token, 0))  # Its logits may not have been finite.
        drafts = {index: drafted[slots[index]] or [0] * len(each) for index, each in places.items()}
        return replace(plan, drafts=drafts) if drafts else plan

    def draft_ahead(self, plan: StepPlan, result: StepResult) -> dict[int, list[int]]:
        """Make a plan's `next_drafts` once it has sampled, by filling in the step that would follow it."""
        sizes = {index: size for index, size in (plan.next_drafts or {}).items() if index not in result.non_finite}
        if not sizes:
            return {}
        runs, drafted = [], plan.drafts or {}
        for index, size in sizes.items():
            kept = len(result.tokens[index]) if index in drafted else int(plan.counts[index])
            runs.append(Run(int(plan.slots[index]), int(plan.starts[index]) + kept, 1 + size))
        batch, places = batch_of(runs), dict(enumerate([TO_BE_DRAFTED] * size for size in sizes.values()))
        following = replace(plan, slots=batch.slots, starts=batch.starts, counts=batch.counts, drafts=places)
        drafts = self.fill(replace(following, admissions=[], table_edits=plan.table_edits[:0])).drafts or {}
        for run, draft in zip(runs, drafts.values(), strict=True):  # The next `fill` may read them.
            self._model.write_tokens(run.slot, run.start + 1, np.array(draft, np.int32))
        return dict(zip(sizes, drafts.values(), strict=True))

    def note_samples(self, batch: Batch) -> None:  # noqa: B027
        """The model has queued the sampling that follows its pass over `batch`."""

    @abstractmethod
    def _draft(self, plan: StepPlan, wanted: dict[int, Run]) -> None:
        """Follow the plan, and sample `size` tokens after the one at `start` for each of `wanted`, or else none."""

    def _follow(self, plan: StepPlan) -> None:
        """Take the plan's admissions and table edits."""
        for admission in plan.admissions:
            self._admit(admission)
        if len(plan.table_edits):
            edits = plan.table_edits[plan.table_edits[:, 0] == self._table]
            edits[:, 0] = 0
            self.backend.edit_tables(edits)

    def _admit(self, admission: Admission) -> None:
        """A draft model's vocabulary may lack the model's last tokens, which are padding as a rule."""
        size, sampling = self._context.spec.vocab_size, admission.sampling
        tokens = np.roll(admission.tokens, -self.shift).clip(max=size - 1)
        biases = {token: bias for token, bias in (sampling.logit_bias or {}).items() if token < size}
        prompt_len = admission.prompt_len - self.shift
        self.backend.admit(Admission(admission.slot, tokens, prompt_len, replace(sampling, logit_bias=biases), None))
        self._keys[admission.slot] = int(sequence_key(sampling))

    def _copy_tokens(self, batch: Batch) -> None:
        """Take the batch's tokens from the model's slots. On a GPU the host need not know them yet."""
        backend, width = self.backend, self._context.config.max_model_len
        with backend.running():
            places = backend.upload(batch.token_slots.astype(np.int64) * width + batch.positions)
            tokens = self._model.tokens.reshape(-1)[places + self.shift]
            backend.tokens.reshape(-1)[places] = tokens.clip(max=self._context.spec.vocab_size - 1)

    def _run_pass(self, runs: list[Run]) -> dict[int, int]:
        """Queue one pass, and return the last row of each slot that samples. Its sample goes into the slot."""
        batch, packed, last_rows, row = batch_of(runs), bytearray(), {}, -1
        self.backend.digest_tables(batch.slots, self._context.table_width)
        self.backend.forward(batch)
        for run in runs:
            row += run.size
            if run.samples:
                noise, last_rows[run.slot] = position_key(self._keys[run.slot], run.end + self.shift), row
                packed += PACKED_LOGIT_ROW.pack(row, run.slot, run.end, False, -1, noise, 0)
        if last_rows:
            self._pending.append((list(last_rows), self.backend.sample(np.ndarray(len(last_rows), LOGIT_ROW, packed))))
        return last_rows


def batch_of(runs: list[Run]) -> Batch:
    slots, starts, sizes, _ = np.array(list(zip(*runs, strict=True)), np.int32)
    return Batch.of(slots, starts, sizes)
