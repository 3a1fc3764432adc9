"""Each row's highest score, and its k-th highest.

The k highest scores all lie in the k strips with the highest maxima, so a rank sends those strips and no others.
"""

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import FLOAT_MAX, jit, jit_varying, run_time_range
from lockstep.workers.backends.cuda.kernels.sampling.fields import TOP_K, Rows, find_row
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import (
    Logits,
    LogitSlice,
    best_of,
    chunk_index,
    load_chunk,
    load_float,
    store_float,
)

_STRIP = tl.constexpr(32)
_SUMMARY_WORDS = tl.constexpr(4)
"""Whether the chunk's logits are finite, its highest score, and the id that has it."""
_STRIPS_AT_ONCE = 8
_LANES = 2048


def summarize(logits: Logits, part: LogitSlice, scores: LogitSlice) -> tuple[Tensor, Tensor]:
    """Return a summary of each chunk, and each strip's highest score."""
    summaries = logits.empty(logits.chunks, _SUMMARY_WORDS.value, dtype=torch.int32)
    maxima = logits.empty(logits.chunks * logits.chunk_size // _STRIP.value)
    _summarize[logits.rows, logits.chunks](
        part.values, scores.values, part.values.shape[1], part.first_id, summaries, maxima, CHUNK=logits.chunk_size
    )
    return summaries, maxima


def best_strips(logits: Logits, scores: LogitSlice, maxima: Tensor, count: int) -> Tensor:
    """Return scores among which are the slice's `count` highest."""
    count = min(count, maxima.shape[1])
    strips, found = maxima.topk(count, sorted=False).indices, logits.empty(count * _STRIP.value)
    _take_strips[logits.rows, -(-count // _STRIPS_AT_ONCE)](
        scores.values, scores.values.shape[1], strips.contiguous(), count, found, AT_ONCE=_STRIPS_AT_ONCE
    )
    return found


def kth_highest(logits: Logits, candidates: Tensor, rows: Rows) -> Tensor:
    """Return the least score that top-k keeps, for the rows that have a top-k."""
    lowest = logits.empty()
    _bisect[(logits.rows,)](
        candidates, candidates.shape[1], rows.rows, rows.params, lowest, VOCAB=sum(logits.widths), LANES=_LANES
    )
    return lowest


@jit
def has_top_k(params: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    top_k = tl.load(params + TOP_K)
    return (top_k > 0) & (top_k < VOCAB)


@jit
def read_summaries(summaries: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """Return whether this program's row is finite, its highest score, and the id that has it."""
    index = tl.minimum(tl.arange(0, PADDED), COUNT - 1)
    own = summaries + (tl.program_id(0).to(tl.int64) * COUNT + index) * _SUMMARY_WORDS
    highest, token = best_of(load_float(own + 1), tl.load(own + 2))
    return tl.min(tl.load(own)) != 0, highest, token


@jit
def _summarize(
    logits: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    summaries: tl.tensor,
    maxima: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    raw, columns = load_chunk(logits, width, CHUNK)
    x, _ = load_chunk(scores, width, CHUNK)
    highest, token = best_of(x, first_id + columns)
    summary = summaries + chunk_index() * _SUMMARY_WORDS
    tl.store(summary, tl.min(((tl.abs(raw) <= FLOAT_MAX) | (columns >= width)).to(tl.int32)))
    store_float(summary + 1, highest)
    tl.store(summary + 2, token)
    STRIPS: tl.constexpr = CHUNK // _STRIP
    tl.store(maxima + chunk_index() * STRIPS + tl.arange(0, STRIPS), tl.max(tl.reshape(x, [STRIPS, _STRIP]), 1))


@jit_varying("count")
def _take_strips(
    scores: tl.tensor, width: tl.tensor, strips: tl.tensor, count: tl.tensor, found: tl.tensor, AT_ONCE: tl.constexpr
) -> None:
    row, nth = tl.program_id(0).to(tl.int64), (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    within = tl.arange(0, _STRIP)[None, :]
    columns = tl.load(strips + row * count + nth, nth < count, 0) * _STRIP + within
    x = tl.load(scores + row * width + columns, columns < width, float("-inf")).to(tl.float32)
    tl.store(found + (row * count + nth) * _STRIP + within, x, nth < count)


@jit
def _bisect(
    candidates: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    slot_params: tl.tensor,
    lowest: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each bound moves on to a value of the row, which saves passes. A row that is not finite ends too."""
    _, params = find_row(rows, slot_params)
    if has_top_k(params, VOCAB) == 0:
        return
    own, k = candidates + tl.program_id(0).to(tl.int64) * count, tl.load(params + TOP_K)
    low, high = tl.full([], -FLOAT_MAX, tl.float32), tl.full([], FLOAT_MAX, tl.float32)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        counts = tl.zeros([LANES], tl.int32)
        above, below = tl.full([LANES], FLOAT_MAX, tl.float32), tl.full([LANES], -FLOAT_MAX, tl.float32)
        highest = below
        for first in run_time_range(0, count, LANES):
            at = first + tl.arange(0, LANES)
            x = tl.load(own + at, at < count, float("-inf"))
            counts += (x >= pivot).to(tl.int32)
            above = tl.where((x >= pivot) & (x < above), x, above)
            below = tl.where((x < pivot) & (x > below), x, below)
            highest = tl.where(x > highest, x, highest)
        reached = tl.sum(counts)
        low = tl.where(reached >= k, tl.min(above), low)
        high = tl.where(reached < k, tl.max(below), tl.where(reached == k, low, tl.minimum(high, tl.max(highest))))
    tl.store(lowest + tl.program_id(0), low)
