"""Sampling and scoring, as `workers.sampling` defines them, with no sort."""

import math
from typing import Any

import numpy as np

from workers.backends.cpu.kernels.sharing import share
from workers.backends.cpu.native.compiler import subroutine
from workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    all_finite,
    any_at_least,
    at,
    exp,
    float_from_bits,
    keep_bits,
    keep_first,
    load,
    max_lanes,
    maximum,
    record_at,
    splat,
    store,
    sum_lanes,
    where_at_least,
)
from workers.batch import NON_FINITE
from workers.sampling import TOKEN_MIX

_FLOAT_MAX = 3.4e38
_LOWEST = float(np.finfo(np.float32).min)
_SMALLEST_WEIGHT_BITS, _ONE_BITS = 0x00800000, 0x3F800000
_WORD = 0xFFFFFFFF


def pick(
    thread: int,
    threads: int,
    count: Pointer,
    rows: Pointer,
    picks: Pointer,
    logits: Pointer,
    stride: int,
    vocab: int,
    params: Pointer,
    tokens: Pointer,
    tokens_stride: int,
    scratch: Pointer,
    integers: Pointer,
    masks: Pointer,
    masks_stride: int,
) -> int:
    """Fill `picks` for `rows`, writing samples to `tokens`.

    Each thread has two rows of `scratch` and two of `integers`. A masked row's mask is the row of `masks` with its own
    index. The logits are overwritten.
    """
    work, spare = at(scratch, 2 * thread * stride), at(scratch, (2 * thread + 1) * stride)
    tallies, ids = at(integers, 2 * thread * stride), at(integers, (2 * thread + 1) * stride)
    first, end = share(thread, threads, count[0])
    for index in range(_next_start(rows, first, count[0]), _next_start(rows, end, count[0])):
        row, result, raw = record_at(rows, index), record_at(picks, index), at(logits, index * stride)
        history, slot_params = at(tokens, row.slot * tokens_stride), record_at(params, row.slot)
        if not _is_finite(raw, vocab):
            result.token = NON_FINITE
            if not row.scored:
                history[row.position] = 0  # The step that is already planned must find a real token.
            continue
        if not row.scored:
            adjusted = raw
            if row.logprobs >= 0:
                adjusted = work
                for column in range(0, vocab, LANES):
                    store(work, column, load(raw, column))
            _adjust(adjusted, slot_params, history, row.position, tallies)
            if row.masked:
                _mask(adjusted, vocab, at(masks, index * masks_stride))
            history[row.position] = _sample(adjusted, spare, ids, vocab, slot_params, row.key[0], row.key[1])
        result.token = history[row.position]
        if row.logprobs >= 0:
            _report(raw, work, vocab, row.logprobs, result)
    return 0


@subroutine
def _next_start(rows: Pointer, index: int, count: int) -> int:
    """A row's penalties read what the slot's earlier rows sample, so those stay on one thread."""
    while 0 < index < count:
        before = record_at(rows, index - 1)
        if before.scored or before.slot != record_at(rows, index).slot:
            break
        index += 1
    return index


@subroutine
def _mask(logits: Pointer, vocab: int, mask: Pointer) -> None:
    for index in range(0, vocab, LANES):
        store(logits, index, keep_bits(load(logits, index), mask[index // 32] >> index % 32, -math.inf))


@subroutine
def _is_finite(logits: Pointer, vocab: int) -> bool:
    whole, index = vocab & -LANES, 0
    while index < whole and all_finite(load(logits, index)):
        index += LANES
    return index == whole and all_finite(keep_first(load(logits, whole), vocab - whole, 0))


@subroutine
def _bounds(logits: Pointer, vocab: int, count: int) -> tuple[float, float]:
    """Return a logit that `count` tokens reach, and the highest: the extremes of the peaks of so many sets."""
    step, floor, peak = -(-count // LANES) * LANES, math.inf, -math.inf
    for first in range(0, step, LANES):
        peaks = splat(-math.inf)
        for index in range(first, vocab, step):
            peaks = maximum(peaks, keep_first(load(logits, index), vocab - index, -math.inf))
        floor, peak = min(floor, -max_lanes(splat(0) - peaks)), max(peak, max_lanes(peaks))
    return floor, peak


@subroutine
def _shortlist(logits: Pointer, ids: Pointer, vocab: int, floor: float) -> int:
    """Move the logits that reach `floor` to the front, and list their tokens in `ids`. Return their number."""
    kept = 0
    for first in range(0, vocab, LANES):
        if any_at_least(load(logits, first), floor):
            for token in range(first, min(first + LANES, vocab)):
                logit = logits[token]
                logits[kept], ids[kept] = logit, token
                kept += logit >= floor
    return kept


@subroutine
def _weigh(logits: Pointer, weights: Pointer, vocab: int, peak: float, temperature: float) -> float:
    """Write the softmax's numerators, of which the largest is 1, padded with 0. Return their sum."""
    total, sharpness = splat(0), splat(1 / temperature)
    for index in range(0, vocab, LANES):
        vector = keep_first(exp((load(logits, index) - splat(peak)) * sharpness), vocab - index, 0)
        store(weights, index, vector)
        total = total + vector
    return sum_lanes(total)  # type: ignore[no-any-return]


@subroutine
def _adjust(logits: Pointer, params: Any, history: Pointer, length: int, tallies: Pointer) -> None:
    """Apply the bias and the penalties. `tallies` is all zeros, before and after."""
    for index in range(params.bias_count):
        logits[params.bias_ids[index]] += params.bias_values[index]
    if params.repetition_penalty == 1 and params.frequency_penalty == 0 and params.presence_penalty == 0:
        return
    for position in range(length):
        token = history[position]
        tallies[token] = max(tallies[token], 1) + (position >= params.prompt_len)
    for position in range(length):
        token = history[position]
        if tallies[token]:
            generated, logit = tallies[token] - 1, logits[token]
            logit = logit / params.repetition_penalty if logit > 0 else logit * params.repetition_penalty
            logit -= generated * params.frequency_penalty + (generated > 0) * params.presence_penalty
            logits[token] = min(max(logit, -_FLOAT_MAX), _FLOAT_MAX)
            tallies[token] = 0


@subroutine
def _sample(logits: Pointer, spare: Pointer, ids: Pointer, vocab: int, params: Any, key: int, second_key: int) -> int:
    few = 0 < params.top_k < vocab // 64
    bound, peak = _bounds(logits, vocab, params.top_k if few else 1)
    if params.temperature == 0:
        _shortlist(logits, ids, vocab, peak)
        return int(ids[0])
    if few:
        vocab = _shortlist(logits, ids, vocab, max(bound, _LOWEST))
    weights = logits
    _weigh(logits, weights, vocab, peak, params.temperature)
    floor = max(params.min_p, float_from_bits(_SMALLEST_WEIGHT_BITS))
    if 0 < params.top_k < vocab:
        floor = max(floor, _cut_off(weights, spare, vocab, params.top_k * 1.0, False))
    if params.top_p < 1:
        mass = _measure(weights, vocab, floor)[1]
        floor = max(floor, _cut_off(weights, spare, vocab, float(params.top_p) * mass, True))
    return _race(weights, ids, few, vocab, floor, key, second_key)


@subroutine
def _measure(weights: Pointer, length: int, floor: float) -> tuple[float, float]:
    """Return the number and the sum of the weights that reach `floor`."""
    number, mass, limit = splat(0), splat(0), splat(floor)
    for index in range(0, length, LANES):
        vector = load(weights, index)
        number = number + where_at_least(vector, limit, splat(1))
        mass = mass + where_at_least(vector, limit, vector)
    return sum_lanes(number), sum_lanes(mass)


@subroutine
def _cut_off(weights: Pointer, spare: Pointer, length: int, goal: float, by_mass: bool) -> float:
    """Return the highest floor that leaves `goal` weights, or that much mass.

    Positive floats are ordered as their bits, so this bisects the bits. Whenever few weights are left in the
    running it moves them to `spare`, which makes all but the first few passes very short.
    """
    low, high = _SMALLEST_WEIGHT_BITS, _ONE_BITS + 1
    while high - low > 1:
        # Cut-offs are seldom under 2**-16 of the peak, so the first guesses stay near it.
        middle = max((low + high) // 2, high - (4 << 23))
        floor = float_from_bits(middle)
        number, mass = _measure(weights, length, floor)
        if (mass if by_mass else number) < goal:
            high = middle
            continue
        low = middle
        if number < length // 8:
            kept = 0
            for first in range(0, length, LANES):
                if any_at_least(load(weights, first), floor):
                    for index in range(first, first + LANES):
                        weight = weights[index]
                        spare[kept] = weight
                        kept += weight >= floor
            store(spare, kept, splat(0))
            weights, length = spare, kept
    return float_from_bits(low)  # type: ignore[no-any-return]


@subroutine
def _mix(word: int) -> int:
    word = ((word ^ (word >> 16)) * TOKEN_MIX[0]) & _WORD
    word = ((word ^ (word >> 15)) * TOKEN_MIX[1]) & _WORD
    return word ^ (word >> 16)


@subroutine
def _race(weights: Pointer, ids: Pointer, listed: bool, vocab: int, floor: float, key: int, second_key: int) -> int:
    """If `listed`, the weights are those of the tokens in `ids`."""
    winner, best = 0, 0.0
    for first in range(0, vocab, LANES):
        if any_at_least(load(weights, first), floor):
            for index in range(first, first + LANES):
                token = ids[index] if listed else index
                uniform = (_mix(_mix(token ^ key) ^ second_key) + 0.5) / 2.0**32
                # The wait is at least `uniform`, so nearly every token loses without a logarithm.
                if weights[index] > best * uniform and weights[index] >= floor:
                    ratio = weights[index] / -math.log1p(-uniform)
                    if ratio > best:
                        winner, best = token, ratio
    return winner


@subroutine
def _report(logits: Pointer, work: Pointer, vocab: int, wanted: int, result: Any) -> None:
    """Fill in the logprob of `result.token`, and the `wanted` likeliest tokens."""
    peak = _bounds(logits, vocab, np.int64(1))[1]
    log_total = math.log(_weigh(logits, work, vocab, peak, 1.0))
    result.logprob = max(logits[result.token] - peak - log_total, -_FLOAT_MAX)
    ids, best, found = result.top_ids, result.top_logprobs, 0
    for first in range(0, vocab if wanted else 0, LANES):
        if found < wanted or any_at_least(load(logits, first), best[wanted - 1]):
            for token in range(first, min(first + LANES, vocab)):
                if found < wanted or logits[token] > best[wanted - 1]:
                    found = min(found + 1, wanted)
                    place = found - 1
                    while place > 0 and best[place - 1] < logits[token]:
                        ids[place], best[place] = ids[place - 1], best[place - 1]
                        place -= 1
                    ids[place], best[place] = token, logits[token]
    for place in range(wanted):
        best[place] = max(best[place] - peak - log_total, -_FLOAT_MAX)
