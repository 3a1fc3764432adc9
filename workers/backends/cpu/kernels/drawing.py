"""Drawing a token from one row of adjusted logits, with no sort."""

import math
from typing import Any

import numpy as np

from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.exponentials import exp
from lockstep.workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    any_at_least,
    float_from_bits,
    keep_first,
    load,
    max_lanes,
    maximum,
    splat,
    store,
    sum_lanes,
    where_at_least,
)
from lockstep.workers.protocol.sampling import TOKEN_MIX

_LOWEST = float(np.finfo(np.float32).min)
_SMALLEST_WEIGHT_BITS, _ONE_BITS = 0x00800000, 0x3F800000
_WORD = 0xFFFFFFFF


@subroutine
def draw(logits: Pointer, spare: Pointer, ids: Pointer, vocab: int, params: Any, key: int, second_key: int) -> int:
    few = 0 < params.top_k < vocab // 64
    bound, highest = bounds(logits, vocab, params.top_k if few else 1)
    if params.temperature == 0:
        _shortlist(logits, ids, vocab, highest)
        return int(ids[0])
    if few:
        vocab = _shortlist(logits, ids, vocab, max(bound, _LOWEST))
    weights = logits
    weigh(logits, weights, vocab, highest, 1.0 / params.temperature)
    floor = max(params.min_p, float_from_bits(_SMALLEST_WEIGHT_BITS))
    for by_mass in (False, True):
        if params.top_p < 1 if by_mass else 0 < params.top_k < vocab:
            goal = params.top_p * _measure(weights, vocab, floor)[1] if by_mass else params.top_k
            floor = max(floor, _cut_off(weights, spare, vocab, goal, by_mass))
    return _race(weights, ids, few, vocab, floor, key, second_key)


@subroutine
def bounds(logits: Pointer, vocab: int, count: int) -> tuple[float, float]:
    """Return a logit that `count` tokens reach, and the highest: the extremes of the peaks of so many sets."""
    step, floor, highest = -(-count // LANES) * LANES, math.inf, -math.inf
    for first in range(0, step, LANES):
        maxima = splat(-math.inf)
        for index in range(first, vocab, step):
            maxima = maximum(maxima, keep_first(load(logits, index), vocab - index, -math.inf))
        floor, highest = min(floor, -max_lanes(splat(0) - maxima)), max(highest, max_lanes(maxima))
    return floor, highest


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
def weigh(logits: Pointer, weights: Pointer, vocab: int, highest: float, sharpness: float) -> float:
    """Write the softmax's numerators, of which the largest is 1, padded with 0. Return their sum."""
    total = splat(0)
    for index in range(0, vocab, LANES):
        vector = keep_first(exp((load(logits, index) - splat(highest)) * splat(sharpness)), vocab - index, 0)
        store(weights, index, vector)
        total = total + vector
    return sum_lanes(total)  # type: ignore[no-any-return]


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
