"""The logprob of each sampled token, and the likeliest tokens beside it.

A chunk is reduced to a ranking, rankings are merged, and the merged ranking of the whole vocabulary has the answer.
"""

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import FLOAT_MAX, jit, jit_varying, power_of_two, run_time_range
from lockstep.workers.backends.cuda.kernels.records import word_of
from lockstep.workers.backends.cuda.kernels.sampling.fields import LOGPROBS, ROW_WORDS, SAMPLE_WORDS, TOKEN
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import (
    Logits,
    best_of,
    chunk_index,
    load_chunk,
    load_float,
    store_float,
)
from lockstep.workers.batch import SAMPLE
from lockstep.workers.protocol.sampling import MAX_LOGPROBS

_LOGPROB, _TOP_IDS, _TOP_LOGPROBS = (word_of(SAMPLE, name) for name in ("logprob", "top_ids", "top_logprobs"))
_PLACES = tl.constexpr(power_of_two(MAX_LOGPROBS))
_HIGHEST, _TOTAL, _SAMPLED, _LOGITS, _IDS, _WORDS = map(
    tl.constexpr, (0, 1, 2, 4, 4 + MAX_LOGPROBS, 4 + 2 * MAX_LOGPROBS)
)
"""A ranking: the highest logit, the sum of exp(logit - highest), the sample's logit, and the likeliest tokens."""


def report_logprobs(logits: Logits, rows: Tensor, samples: Tensor) -> None:
    """Complete `samples`, whose tokens are filled in, for the `rows` that ask."""

    def merge(rankings: Tensor) -> Tensor:
        merged, most = logits.empty(1, _WORDS.value, dtype=torch.int32), max(logits.chunks, len(logits.widths))
        _merge_rankings[(logits.rows,)](rankings, rankings.shape[1], rows, samples, merged, PADDED=power_of_two(most))
        return merged

    own = []
    for values, first_id in logits.slices:
        rankings = logits.empty(logits.chunks, _WORDS.value, dtype=torch.int32)
        _rank[logits.rows, logits.chunks](
            values, values.shape[1], first_id, rows, samples, rankings, CHUNK=logits.chunk_size
        )
        own.append(merge(rankings))
    if len(logits.widths) > 1:
        merge(logits.exchange(own))


@jit
def _rank(
    logits: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    rows: tl.tensor,
    samples: tl.tensor,
    rankings: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    wanted, token = _asked_of(rows, samples)
    if (wanted >= 0) & (token >= 0):
        x, columns = load_chunk(logits, width, CHUNK)
        ids, highest = first_id + columns, tl.maximum(tl.max(x), -FLOAT_MAX)
        total, sampled = tl.sum(tl.exp(x - highest)), tl.max(tl.where(ids == token, x, float("-inf")))
        _store_ranking(rankings + chunk_index() * _WORDS, highest, total, sampled, x, ids, wanted)


@jit_varying("count")
def _merge_rankings(
    rankings: tl.tensor, count: tl.tensor, rows: tl.tensor, samples: tl.tensor, merged: tl.tensor, PADDED: tl.constexpr
) -> None:
    """It also fills the sample in. The last merge, which is of the whole vocabulary, overwrites the others."""
    wanted, token = _asked_of(rows, samples)
    if (wanted >= 0) & (token >= 0):
        index, nth = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
        own = rankings + (index * count + tl.minimum(nth, count - 1)) * _WORDS
        highest, sampled = tl.max(load_float(own + _HIGHEST)), tl.max(load_float(own + _SAMPLED))
        total = tl.sum(load_float(own + _TOTAL, nth < count) * tl.exp(load_float(own + _HIGHEST) - highest))
        at = tl.arange(0, PADDED * _PLACES)
        entries = rankings + (index * count + at // _PLACES) * _WORDS + at % _PLACES
        listed = (at < count * _PLACES) & (at % _PLACES < wanted)
        x = tl.where(listed, load_float(entries + _LOGITS, listed), float("-inf"))
        ids = tl.load(entries + _IDS, listed, 0)
        top_logits, top_ids = _store_ranking(merged + index * _WORDS, highest, total, sampled, x, ids, wanted)
        sample, places, log_total = samples + index * SAMPLE_WORDS, tl.arange(0, _PLACES), tl.log(total)
        # Two finite logits can be further apart than a float reaches, and a logprob must be finite.
        store_float(sample + _LOGPROB, tl.maximum(sampled - highest - log_total, -FLOAT_MAX))
        top_logprobs = tl.maximum(top_logits - highest - log_total, -FLOAT_MAX)
        store_float(sample + _TOP_LOGPROBS + places, top_logprobs, places < wanted)
        tl.store(sample + _TOP_IDS + places, top_ids, places < wanted)


@jit
def _asked_of(rows: tl.tensor, samples: tl.tensor) -> tl.tuple:
    """Return how many alternatives this program's row wants, and its token."""
    index = tl.program_id(0)
    return tl.load(rows + index * ROW_WORDS + LOGPROBS), tl.load(samples + index * SAMPLE_WORDS + TOKEN)


@jit
def _store_ranking(
    out: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    sampled: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    wanted: tl.tensor,
) -> tl.tuple:
    """Return the `wanted` highest of `x` and their ids, going down by value and then up by id."""
    places = tl.arange(0, _PLACES)
    top_logits, top_ids = tl.zeros([_PLACES], tl.float32), tl.zeros([_PLACES], tl.int32)
    for place in run_time_range(wanted):
        best, token = best_of(x, ids)
        top_logits, top_ids = tl.where(places == place, best, top_logits), tl.where(places == place, token, top_ids)
        x = tl.where(ids == token, float("-inf"), x)
    store_float(out + _HIGHEST, highest)
    store_float(out + _TOTAL, total)
    store_float(out + _SAMPLED, sampled)
    store_float(out + _LOGITS + places, top_logits, places < wanted)
    tl.store(out + _IDS + places, top_ids, places < wanted)
    return top_logits, top_ids
