"""Drafts from the model's own MTP head. `workers.specs.mtp` describes it."""

from typing import Any, cast

import numpy as np

from lockstep.workers.batch import Batch, expand_runs
from lockstep.workers.drafting.drafter import Drafter, Run
from lockstep.workers.drafting.mtp_decoder import MtpDecoder
from lockstep.workers.protocol.steps import StepPlan


class MtpHead(Drafter):
    """It runs one step behind the model, as each position needs the model's hidden state there, and the next token.

    That pass gives the first draft token. For each further one, the head reads its own hidden state and its own token.
    """

    shift = 1

    def start_epoch(self) -> None:
        super().start_epoch()
        self._behind: Batch | None = None
        """The model's last pass, until the head has caught up. The model still holds its hidden states."""

    def note_samples(self, batch: Batch) -> None:
        self._copy_tokens(batch)  # The next plan may give the slots to others.
        self._behind = batch

    def _draft(self, plan: StepPlan, wanted: dict[int, Run]) -> None:
        admitted = {admission.slot for admission in plan.admissions}
        last_rows = self._catch_up({slot: run for slot, run in wanted.items() if slot not in admitted})
        self._follow(plan)  # Only now, as that pass needed the tables of its own step.
        depth = 1
        while slots := [slot for slot in last_rows if depth < wanted[slot].size]:
            self._give(self.backend.hidden(), [last_rows[slot] for slot in slots])
            last_rows = self._run_pass([Run(slot, wanted[slot].start + depth - 1, 1, samples=True) for slot in slots])
            depth += 1

    def _catch_up(self, wanted: dict[int, Run]) -> dict[int, int]:
        """A sequence that sat the last step out has no hidden state to draft from."""
        batch, self._behind = self._behind, None
        if batch is None:
            return {}
        runs = []
        for slot, start, count in zip(batch.slots.tolist(), batch.starts.tolist(), batch.counts.tolist(), strict=True):
            accepted = wanted[slot].start - start if slot in wanted else 0
            runs.append(Run(slot, start, accepted, samples=True) if 0 < accepted <= count else Run(slot, start, count))
        first_rows = batch.counts.cumsum(dtype=np.int32) - batch.counts
        self._give(self._model.hidden(), expand_runs(first_rows, np.array([run.size for run in runs], np.int32)))
        return self._run_pass(runs)

    def _give(self, hidden: Any, rows: Any) -> None:
        """Make these rows of `hidden` the input of the head's next pass."""
        with self.backend.running():
            given = cast(MtpDecoder, self.backend.model).given
            given.values[: len(rows)] = hidden[self.backend.upload(np.array(rows, np.int64))]
