"""From logits to scores: biases, penalties and a grammar's mask."""

import torch
import triton.language as tl

from lockstep.workers.backends.cuda.kernels.jit import FLOAT_MAX, jit, run_time_range
from lockstep.workers.backends.cuda.kernels.records import word_of
from lockstep.workers.backends.cuda.kernels.sampling.fields import MASKED, POSITION, SCORED, SLOT, Rows, find_row
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits, LogitSlice, load_chunk, load_float
from lockstep.workers.backends.host_slots import SLOT_PARAMS

_REPETITION, _FREQUENCY, _PRESENCE = (
    word_of(SLOT_PARAMS, f"{name}_penalty") for name in ("repetition", "frequency", "presence")
)
_PROMPT_LEN, _BIAS_COUNT, _BIAS_IDS, _BIAS_VALUES = (
    word_of(SLOT_PARAMS, name) for name in ("prompt_len", "bias_count", "bias_ids", "bias_values")
)
_IN_PROMPT = tl.constexpr(1 << 30)
"""In a token's tally, above its count in the output."""
_IDS_AT_ONCE = tl.constexpr(1024)


def adjust(logits: Logits, part: LogitSlice, rows: Rows) -> LogitSlice:
    width = part.values.shape[1]
    scores, tallies = logits.empty(width), logits.empty(width, dtype=torch.int32)
    _adjust[logits.rows, logits.chunks](
        *(part.values, width, part.first_id, *rows, rows.ids.stride(0), scores, tallies),
        MASK_WORDS=(sum(logits.widths) + 31) // 32,
        CHUNK=logits.chunk_size,
        enable_fp_fusion=False,  # A penalty must round as the reference's does, or a tie breaks differently.
    )
    return LogitSlice(scores, part.first_id)


@jit
def _adjust(
    logits: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    rows: tl.tensor,
    slot_params: tl.tensor,  # Triton's launcher has a variable named `params`, which would hide this.
    ids: tl.tensor,
    masks: tl.tensor,
    ids_stride: tl.tensor,
    scores: tl.tensor,
    tallies: tl.tensor,
    MASK_WORDS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, params = find_row(rows, slot_params)
    x, columns = load_chunk(logits, width, CHUNK)
    scores += tl.program_id(0).to(tl.int64) * width
    tallies += tl.program_id(0).to(tl.int64) * width
    inside, start = columns < width, tl.program_id(1) * CHUNK
    span = (first_id, start, tl.minimum(start + CHUNK, width))
    if tl.load(row + SCORED) == 0:
        if tl.load(params + _BIAS_COUNT) > 0:
            tl.store(scores + columns, x, inside)
            _add_biases(scores, params, span)
            x = tl.load(scores + columns, inside, 0.0)
        repetition = load_float(params + _REPETITION)
        frequency, presence = load_float(params + _FREQUENCY), load_float(params + _PRESENCE)
        if (repetition != 1) | (frequency != 0) | (presence != 0):
            tl.store(tallies + columns, 0, inside)
            history = ids + tl.load(row + SLOT).to(tl.int64) * ids_stride
            _tally(tallies, history, tl.load(row + POSITION), tl.load(params + _PROMPT_LEN), span)
            seen = tl.load(tallies + columns, inside, 0, cache_modifier=".cg")
            count = seen & (_IN_PROMPT - 1)
            penalized = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            penalized -= count.to(tl.float32) * frequency + tl.where(count > 0, presence, 0.0)
            x = tl.where(seen != 0, tl.minimum(tl.maximum(penalized, -FLOAT_MAX), FLOAT_MAX), x)
        masked = tl.load(row + MASKED).to(tl.int64)
        if masked != 0:
            tokens = first_id + columns
            allowed = (tl.load(masks + (masked - 1) * MASK_WORDS + tokens // 32, inside, 0) >> (tokens % 32)) & 1
            x = tl.where(allowed != 0, x, float("-inf"))
    tl.store(scores + columns, x, inside)


@jit
def _find_in_chunk(tokens: tl.tensor, listed: tl.tensor, span: tl.tuple) -> tl.tuple:
    """Return the tokens' columns, and which of the `listed` are this program's."""
    first_id, start, stop = span
    columns = tl.load(tokens, listed, 0) - first_id
    return columns, listed & (columns >= start) & (columns < stop)


@jit
def _add_biases(scores: tl.tensor, params: tl.tensor, span: tl.tuple) -> None:
    tl.debug_barrier()  # Here and below: a thread is about to read what others of this program wrote.
    count = tl.load(params + _BIAS_COUNT)
    for first in run_time_range(0, count, _IDS_AT_ONCE):
        index = first + tl.arange(0, _IDS_AT_ONCE)
        columns, own = _find_in_chunk(params + _BIAS_IDS + index, index < count, span)
        biased = tl.load(scores + columns, own, 0.0) + load_float(params + _BIAS_VALUES + index, own)
        tl.store(scores + columns, biased, own)
    tl.debug_barrier()


@jit
def _tally(tallies: tl.tensor, history: tl.tensor, length: tl.tensor, prompt_len: tl.tensor, span: tl.tuple) -> None:
    tl.debug_barrier()
    for first in run_time_range(0, length, _IDS_AT_ONCE):
        at = first + tl.arange(0, _IDS_AT_ONCE)
        columns, own = _find_in_chunk(history + at, at < length, span)
        tl.atomic_or(tallies + columns, _IN_PROMPT, own & (at < prompt_len), sem="relaxed")
        tl.atomic_add(tallies + columns, 1, own & (at >= prompt_len), sem="relaxed")
    tl.debug_barrier()
