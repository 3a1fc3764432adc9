"""The logprob of each sampled token, and the likeliest tokens beside it."""

import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import jit, run_time_range
from lockstep.workers.backends.cuda.kernels.records import word_of, words_in
from lockstep.workers.backends.cuda.kernels.vocabulary import FLOAT_MAX, next_best, pass_options
from lockstep.workers.batch import LOGIT_ROW, SAMPLE

_ROW_WORDS, _WANTED = tl.constexpr(words_in(LOGIT_ROW)), word_of(LOGIT_ROW, "logprobs")
_SAMPLE_WORDS = tl.constexpr(words_in(SAMPLE))
_PICKED, _LOGPROB, _TOP_IDS, _TOP_LOGPROBS = (
    word_of(SAMPLE, name) for name in ("token", "logprob", "top_ids", "top_logprobs")
)


def report_logprobs(logits: Tensor, rows: Tensor, samples: Tensor) -> None:
    """Complete `samples`, whose tokens are filled in, for the `rows` that ask."""
    _report[(len(logits),)](logits, rows, samples, **pass_options(logits.shape[1]))


@jit
def _report(logits: tl.tensor, rows: tl.tensor, samples: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    own, sample = logits + index * VOCAB, samples + index * _SAMPLE_WORDS
    wanted, token = tl.load(rows + index * _ROW_WORDS + _WANTED), tl.load(sample + _PICKED)
    if (wanted < 0) | (token < 0):
        return
    highest, best_id = next_best(own, float("inf"), 0, VOCAB, LANES)
    total = tl.zeros([LANES], tl.float32)
    for first in range(0, VOCAB, LANES):
        ids = first + tl.arange(0, LANES)
        total += tl.exp(tl.load(own + ids, ids < VOCAB, float("-inf")).to(tl.float32) - highest)
    log_total = tl.log(tl.sum(total))
    _store_logprob(sample + _LOGPROB, tl.load(own + token).to(tl.float32) - highest - log_total)
    best = highest
    for place in run_time_range(wanted):
        if place > 0:
            best, best_id = next_best(own, best, best_id, VOCAB, LANES)
        tl.store(sample + _TOP_IDS + place, best_id)
        _store_logprob(sample + _TOP_LOGPROBS + place, best - highest - log_total)


@jit
def _store_logprob(word: tl.tensor, logprob: tl.tensor) -> None:
    """Two finite logits can be further apart than a float reaches, and a logprob must be finite."""
    tl.store(word, tl.maximum(logprob, -FLOAT_MAX).to(tl.int32, bitcast=True))
