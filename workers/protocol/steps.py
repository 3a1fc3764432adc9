"""The messages of one step: the plan that every rank gets, and the result that each sends back."""

import operator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.protocol.attachments import Adapter, StepImages
from lockstep.workers.protocol.sampling import Logprobs, SamplingParams
from lockstep.workers.protocol.wire import message

NO_ADAPTER = -1
TO_BE_DRAFTED = -1
"""In a plan's drafts, stands for a token that the ranks' own drafter is to make."""


@message
class Admission:
    """Gives a slot to a sequence, and empties the slot's block tables."""

    slot: int
    tokens: NDArray[np.int32]
    """All that are known. Each rank that samples appends its own, so a plan can use one not yet reported."""
    prompt_len: int
    sampling: SamplingParams
    score_from: int | None
    second_text_from: int | None = None
    """See `Task.second_text_from`."""


@message
class StepPlan:
    """One step, the same for every rank. Answered by `StepResult` or `Failed`.

    Sequence i computes positions `starts[i]` to `starts[i] + counts[i] - 1` of the tokens in `slots[i]`.
    """

    epoch: int
    step: int
    admissions: list[Admission]
    table_edits: NDArray[np.int32]
    """[edits, 4]: cache group, slot, index in the slot's table, block. Applied after the admissions."""
    digest: int
    """Of the tables of `slots`, after the edits."""
    slots: NDArray[np.int32]
    starts: NDArray[np.int32]
    counts: NDArray[np.int32]
    samples: NDArray[np.bool_]
    """Whether each sequence samples the token after its last position."""
    drafts: dict[int, list[int]] | None = None
    """By index: the sequence's last tokens in this step, which are not known. It samples at each, until one differs."""
    masked: list[int] | None = None
    """The indexes of the sequences that follow a grammar. If there are any, `StepMasks` is the next command."""
    adapter_slots: list[int] | None = None
    """For each sequence, if any has an adapter: the slot that holds its adapter, or `NO_ADAPTER`."""
    adapter_loads: dict[int, Adapter] | None = None
    """By slot: the adapters to load before the step."""
    images: StepImages | None = None
    new_tokens: NDArray[np.int32] | None = None
    """[tokens, 3]: slot, position, token. The last pipeline stage has sampled them, and the first lacks them."""
    next_drafts: dict[int, int] | None = None
    """By index: how many tokens the last stage is to draft after this step's sample. The tables have room for them."""

    @property
    def longest(self) -> int:
        """No table of `slots` has a block for a position beyond so many."""
        ends: list[int] = list(map(operator.add, self.starts.tolist(), self.counts.tolist()))
        for index, size in (self.next_drafts or {}).items():
            ends[index] += 1 + size
        return max(ends)


@message
class StepMasks:
    epoch: int
    step: int
    masks: dict[int, bytes]
    """By index in the plan: one row of `workers.batch.Masks`. The sample of a sequence that has none is not used."""


@message
class StepResult:
    epoch: int
    step: int
    digest: int
    tokens: list[list[int]]
    """For each sequence of the plan: the prompt tokens that were scored, then the samples. Last stage only."""
    logprobs: dict[int, list[Logprobs]]
    """By index in the plan, for the sequences that asked. Only the first sampling rank sends them."""
    non_finite: list[int]
    """The indexes of the sequences whose logits were not finite. Their tokens mean nothing."""
    held_s: float = 0.0
    """How long before it was sent the step had ended."""
    failed: dict[int, str] | None = None
    """By index in the plan: why this rank computed a sequence wrongly. Any rank may say so."""
    pooled: dict[int, NDArray[np.float32]] | None = None
    """By index in the plan: in a model that pools, what a sequence gives in place of a sample. See `logprobs`."""
    next_drafts: dict[int, list[int]] | None = None
    """See `StepPlan.next_drafts`."""


def merge_results(first: StepResult, all_ranks: list[StepResult]) -> StepResult:
    """Return the `first` sampling rank's result, with the failures that any rank has reported."""
    failed = {index: reason for result in all_ranks for index, reason in (result.failed or {}).items()}
    return replace(first, failed=failed) if failed else first
