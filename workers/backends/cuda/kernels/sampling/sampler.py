"""Sampling as `workers.protocol.sampling` defines it. It asks nothing of the host, and all ranks get the same."""

from typing import NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import jit, power_of_two
from lockstep.workers.backends.cuda.kernels.sampling import highest, race
from lockstep.workers.backends.cuda.kernels.sampling.fields import (
    POSITION,
    SAMPLE_WORDS,
    SCORED,
    SLOT,
    TOKEN,
    Rows,
    find_row,
)
from lockstep.workers.backends.cuda.kernels.sampling.highest import read_summaries
from lockstep.workers.backends.cuda.kernels.sampling.logprobs import report_logprobs
from lockstep.workers.backends.cuda.kernels.sampling.race import draws, winner_of
from lockstep.workers.backends.cuda.kernels.sampling.scores import adjust
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits
from lockstep.workers.batch import NON_FINITE, LogitRows

_NON_FINITE = tl.constexpr(NON_FINITE)


class Needs(NamedTuple):
    """Which kernels and exchanges some row of a step needs. A greedy step has two kernels and one exchange."""

    adjustment: bool
    race: bool
    top_k: int
    """The largest, or 0."""
    top_p: bool
    logprobs: bool

    @classmethod
    def of(cls, rows: LogitRows, params: NDArray[np.void], vocab_size: int) -> "Needs":
        """`params` are the host's copy of every slot's."""
        slots = rows["slot"]
        drawing = slots[params["temperature"][slots] > 0]
        top_k, neutral = params["top_k"][drawing], {"repetition_penalty": 1}
        adjustments = ("bias_count", "repetition_penalty", "frequency_penalty", "presence_penalty")
        return cls(
            bool(rows["masked"].any())
            or any((params[name][slots] != neutral.get(name, 0)).any() for name in adjustments),
            len(drawing) > 0,
            int(top_k[top_k < vocab_size].max(initial=0)),
            bool((params["top_p"][drawing] < 1).any()),
            bool((rows["logprobs"] >= 0).any()),
        )


def sample(logits: Logits, rows: Rows, needs: Needs, samples: Tensor) -> None:
    """Fill in `samples`, which are records of `SAMPLE`, and write each sampled token to `rows.ids`."""
    scores = [adjust(logits, part, rows) if needs.adjustment else part for part in logits.slices]
    own, maxima = zip(
        *(highest.summarize(logits, *pair) for pair in zip(logits.slices, scores, strict=True)), strict=True
    )
    summaries = logits.exchange(own)
    # A kernel reads these only for rows that need them, so until then any memory of the right type will do.
    lowest, contenders, masses = maxima[0], summaries, maxima[0]
    if needs.top_k:
        strips = [highest.best_strips(logits, *pair, needs.top_k) for pair in zip(scores, maxima, strict=True)]
        lowest = highest.kth_highest(logits, logits.exchange(strips), rows)
    rules = race.Rules(rows, summaries, lowest)
    if needs.race:
        lists = logits.exchange([race.list_contenders(logits, part, rules) for part in scores])
        contenders = race.merge_contenders(logits, lists, rows)
    if needs.top_p:
        masses = logits.exchange([race.masses_above(logits, part, rules, contenders) for part in scores])
    _choose_token[(logits.rows,)](
        *(rows.rows, rows.params, rows.ids, rows.ids.stride(0), summaries, contenders, masses, samples),
        RANKS=len(logits.widths),
        SUMMARIES=summaries.shape[1],
        PADDED=power_of_two(summaries.shape[1]),
        num_warps=1,
    )
    if needs.logprobs:
        report_logprobs(logits, rows.rows, samples)


@jit
def _choose_token(
    rows: tl.tensor,
    slot_params: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    summaries: tl.tensor,
    contenders: tl.tensor,
    masses: tl.tensor,
    samples: tl.tensor,
    RANKS: tl.constexpr,
    SUMMARIES: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, params = find_row(rows, slot_params)
    finite, _, token = read_summaries(summaries, SUMMARIES, PADDED)
    place = ids + tl.load(row + SLOT).to(tl.int64) * ids_stride + tl.load(row + POSITION)
    if draws(row, params):
        token = winner_of(contenders, masses, params, token, RANKS)
    if tl.load(row + SCORED) != 0:
        token = tl.load(place)
    else:
        tl.store(place, tl.where(finite, token, 0))
    tl.store(samples + tl.program_id(0) * SAMPLE_WORDS + TOKEN, tl.where(finite, token, _NON_FINITE))
