"""Sampling as `workers.protocol.sampling` defines it, with no sort and nothing asked of the host.

Top-p needs no cut-off. The race is run among all tokens; if those likelier than its winner already hold
top-p of the mass, the winner is out, with all that are no likelier, and the rest race again on the same
noise. The first winner to stand is the one that a race among the kept tokens alone would have had.
"""

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import jit, run_time_range
from lockstep.workers.backends.cuda.kernels.records import word_of, words_in
from lockstep.workers.backends.cuda.kernels.vocabulary import (
    FLOAT_MAX,
    best_of_lanes,
    kth_highest,
    next_best,
    pass_options,
)
from lockstep.workers.backends.host_slots import SLOT_PARAMS
from lockstep.workers.batch import LOGIT_ROW, NON_FINITE, SAMPLE
from lockstep.workers.protocol.sampling import TOKEN_MIX

_ROW_WORDS = tl.constexpr(words_in(LOGIT_ROW))
_SLOT, _POSITION, _SCORED, _KEY, _MASKED = (
    word_of(LOGIT_ROW, name) for name in ("slot", "position", "scored", "key", "masked")
)
_PARAM_WORDS = tl.constexpr(words_in(SLOT_PARAMS))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = (
    word_of(SLOT_PARAMS, name) for name in ("temperature", "top_k", "top_p", "min_p")
)
_REPETITION, _FREQUENCY, _PRESENCE = (
    word_of(SLOT_PARAMS, f"{name}_penalty") for name in ("repetition", "frequency", "presence")
)
_PROMPT_LEN, _BIAS_COUNT, _BIAS_IDS, _BIAS_VALUES = (
    word_of(SLOT_PARAMS, name) for name in ("prompt_len", "bias_count", "bias_ids", "bias_values")
)
_SAMPLE_WORDS, _SAMPLED_TOKEN = tl.constexpr(words_in(SAMPLE)), word_of(SAMPLE, "token")
_NON_FINITE = tl.constexpr(NON_FINITE)
_MIX_FIRST, _MIX_SECOND = map(tl.constexpr, TOKEN_MIX)
_IN_PROMPT = tl.constexpr(1 << 30)
"""In a token's tally, above its count in the output."""
_IDS_AT_ONCE = tl.constexpr(1024)


def sample(logits: Tensor, rows: Tensor, params: Tensor, ids: Tensor, samples: Tensor, masks: Tensor) -> None:
    """Fill in the token of each of `samples`, and write each sample to `ids` [slots, positions].

    `rows`, `params` and `samples` are records of `LOGIT_ROW`, `SLOT_PARAMS` and `SAMPLE`, as int32 words, and
    `masks` are `Masks`. They are read only for rows that name one.
    """
    scores = torch.empty_like(logits, dtype=torch.float32)
    tallies = torch.empty_like(logits, dtype=torch.int32)
    _sample[(len(logits),)](
        *(logits, rows, params, ids, ids.stride(0), samples, masks, scores, tallies),
        **pass_options(logits.shape[1]),
        enable_fp_fusion=False,  # A penalty must round as the reference's does, or a tie breaks differently.
    )
    # A row that checks a draft token reads what the row before it replaces. In one kernel, each rank would see
    # that race end its own way.
    _keep_samples[(len(logits),)](rows, samples, ids, ids.stride(0), num_warps=1)


@jit
def _sample(
    logits: tl.tensor,
    rows: tl.tensor,
    slot_params: tl.tensor,  # Triton's launcher has a variable named `params`, which would hide this.
    ids: tl.tensor,
    ids_stride: tl.tensor,
    samples: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    tallies: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = rows + index * _ROW_WORDS
    slot, position = tl.load(row + _SLOT).to(tl.int64), tl.load(row + _POSITION)
    history, own_params = ids + slot * ids_stride, slot_params + slot * _PARAM_WORDS
    own_scores = scores + index * VOCAB
    finite = _copy_if_finite(logits + index * VOCAB, own_scores, VOCAB, LANES)
    token = tl.zeros([], tl.int32)
    if tl.load(row + _SCORED) != 0:
        token = tl.load(history + position)
    else:
        if finite:
            _add_biases(own_scores, own_params)
            _penalize(own_scores, tallies + index * VOCAB, own_params, history, position, VOCAB, LANES)
            masked = tl.load(row + _MASKED).to(tl.int64)
            if masked != 0:
                _apply_mask(own_scores, masks + (masked - 1) * ((VOCAB + 31) // 32), VOCAB, LANES)
            highest, token = next_best(own_scores, float("inf"), 0, VOCAB, LANES)
            if _float(own_params + _TEMPERATURE) > 0:
                token = _draw(own_scores, highest, own_params, row + _KEY, VOCAB, LANES)
    tl.store(samples + index * _SAMPLE_WORDS + _SAMPLED_TOKEN, tl.where(finite, token, _NON_FINITE))


@jit
def _keep_samples(rows: tl.tensor, samples: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor) -> None:
    row = rows + tl.program_id(0) * _ROW_WORDS
    if tl.load(row + _SCORED) == 0:
        token = tl.load(samples + tl.program_id(0) * _SAMPLE_WORDS + _SAMPLED_TOKEN)
        tl.store(ids + tl.load(row + _SLOT).to(tl.int64) * ids_stride + tl.load(row + _POSITION), tl.maximum(token, 0))


@jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@jit
def _copy_if_finite(logits: tl.tensor, scores: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Copy the row as float32, and return whether all of it is finite."""
    finite = tl.full([LANES], 1, tl.int32)
    for first in range(0, VOCAB, LANES):
        ids = first + tl.arange(0, LANES)
        x = tl.load(logits + ids, ids < VOCAB, 0.0).to(tl.float32)
        finite = tl.where(tl.abs(x) <= FLOAT_MAX, finite, 0)
        tl.store(scores + ids, x, ids < VOCAB)
    tl.debug_barrier()  # Here and below: the next pass reads what other threads of this program wrote.
    return tl.min(finite) != 0


@jit
def _add_biases(scores: tl.tensor, params: tl.tensor) -> None:
    count = tl.load(params + _BIAS_COUNT)
    for first in run_time_range(0, count, _IDS_AT_ONCE):
        index = first + tl.arange(0, _IDS_AT_ONCE)
        biased = scores + tl.load(params + _BIAS_IDS + index, index < count, 0)
        bias = tl.load(params + _BIAS_VALUES + index, index < count, 0).to(tl.float32, bitcast=True)
        tl.store(biased, tl.load(biased, index < count, 0.0) + bias, index < count)
    tl.debug_barrier()


@jit
def _penalize(
    scores: tl.tensor,
    tallies: tl.tensor,
    params: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    repetition = _float(params + _REPETITION)
    frequency, presence = _float(params + _FREQUENCY), _float(params + _PRESENCE)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        for first in range(0, VOCAB, LANES):
            ids = first + tl.arange(0, LANES)
            tl.store(tallies + ids, 0, ids < VOCAB)
        tl.debug_barrier()
        prompt_len = tl.load(params + _PROMPT_LEN)
        for first in run_time_range(0, length, _IDS_AT_ONCE):
            at = first + tl.arange(0, _IDS_AT_ONCE)
            tally = tallies + tl.load(history + at, at < length, 0)
            tl.atomic_or(tally, _IN_PROMPT, (at < length) & (at < prompt_len), sem="relaxed")
            tl.atomic_add(tally, 1, (at < length) & (at >= prompt_len), sem="relaxed")
        tl.debug_barrier()
        for first in range(0, VOCAB, LANES):
            ids = first + tl.arange(0, LANES)
            seen = tl.load(tallies + ids, ids < VOCAB, 0, cache_modifier=".cg")
            x = tl.load(scores + ids, seen != 0, 0.0)
            x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            count = seen & (_IN_PROMPT - 1)
            x -= count.to(tl.float32) * frequency + tl.where(count > 0, presence, 0.0)
            tl.store(scores + ids, tl.minimum(tl.maximum(x, -FLOAT_MAX), FLOAT_MAX), seen != 0)
        tl.debug_barrier()


@jit
def _apply_mask(scores: tl.tensor, mask: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> None:
    for first in range(0, VOCAB, LANES):
        ids = first + tl.arange(0, LANES)
        allowed = (tl.load(mask + ids // 32, ids < VOCAB, 0) >> (ids % 32)) & 1
        tl.store(scores + ids, float("-inf"), (ids < VOCAB) & (allowed == 0))
    tl.debug_barrier()


@jit
def _draw(
    scores: tl.tensor,
    highest: tl.tensor,
    params: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    top_k, top_p = tl.load(params + _TOP_K), _float(params + _TOP_P)
    lowest = tl.full([], -FLOAT_MAX, tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        lowest = kth_highest(scores, top_k, highest, VOCAB, LANES)
    rule = (lowest, highest, 1.0 / _float(params + _TEMPERATURE), _float(params + _MIN_P))
    beaten = tl.full([], float("-inf"), tl.float32)
    allowed = tl.zeros([], tl.float32)
    if top_p < 1:
        allowed = top_p * _mass(scores, rule, beaten, VOCAB, LANES)
    token = tl.zeros([], tl.int32)
    racing = tl.full([], 1, tl.int1)
    while racing:
        token = _race(scores, rule, beaten, key, VOCAB, LANES)
        beaten = tl.load(scores + token)
        racing = (top_p < 1) & (beaten < highest)
        if racing:
            racing = _mass(scores, rule, beaten, VOCAB, LANES) >= allowed
    return token


@jit
def _weigh(scores: tl.tensor, ids: tl.tensor, rule: tl.tuple, over: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Return each token's probability over the likeliest's, or 0 if it is cut or does not score `over`."""
    lowest, highest, coldness, min_p = rule
    x = tl.load(scores + ids, ids < VOCAB, float("-inf"))
    weight = tl.exp((x - highest) * coldness)
    return tl.where((x >= lowest) & (x > over) & (weight >= min_p), weight, 0.0)


@jit
def _mass(scores: tl.tensor, rule: tl.tuple, over: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    total = tl.zeros([LANES], tl.float32)
    for first in range(0, VOCAB, LANES):
        total += _weigh(scores, first + tl.arange(0, LANES), rule, over, VOCAB)
    return tl.sum(total)


@jit
def _race(
    scores: tl.tensor, rule: tl.tuple, over: tl.tensor, key: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    first_key, second_key = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    best = tl.zeros([LANES], tl.float32)
    best_id = tl.zeros([LANES], tl.int32)
    for first in range(0, VOCAB, LANES):
        ids = first + tl.arange(0, LANES)
        noise = _mix(_mix(ids.to(tl.uint32) ^ first_key) ^ second_key)
        pace = _weigh(scores, ids, rule, over, VOCAB) / _waiting_time(noise)
        best, best_id = tl.maximum(pace, best), tl.where(pace > best, ids, best_id)
    _, winner = best_of_lanes(best, best_id, VOCAB)
    return winner


@jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * _MIX_FIRST
    words = (words ^ (words >> 15)) * _MIX_SECOND
    return words ^ (words >> 16)


@jit
def _waiting_time(noise: tl.tensor) -> tl.tensor:
    """Return -log(1 - u). The shortest waits decide the race, and 1 - u would round their digits away."""
    u = (noise.to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    rest = ((noise ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    return tl.where(u < 1 / 32, series, -tl.log(rest))
