"""Rounding a run of values to 16-bit multiples of one scale."""

import math

import numpy as np

from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    keep_first,
    load,
    max_lanes,
    maximum,
    splat,
    sum_lanes,
)
from lockstep.workers.backends.cpu.native.words import is_fixed, put

LEAST_SQUARES = 1e-30
ONE = np.float32(1)

Limits = tuple[np.float32, np.float32]


def limits(norm: float, largest: float) -> Limits:
    """Say what a run, and each value in it, may measure before it is rounded."""
    return np.float32(1 / norm), np.float32(1 / largest)


@subroutine
def choose_scale(values: Pointer, count: int, within: Limits) -> np.float32:
    """Return the finest scale that keeps the values `within` limits. It is not finite unless they are."""
    last = (count - 1) & -LANES
    tail = keep_first(load(values, last), count - last, 0)
    even, odd = splat(LEAST_SQUARES), tail * tail
    largest = odd
    for offset in range(0, last, LANES):
        squares = load(values, offset) * load(values, offset)
        even, odd, largest = odd, even + squares, maximum(largest, squares)
    return np.float32(max(math.sqrt(sum_lanes(even + odd)) * within[0], math.sqrt(max_lanes(largest)) * within[1]))


@subroutine
def copy_as_words(values: Pointer, count: int, within: Limits, words: Pointer, stride: int) -> np.float32:
    """Write words that are `stride` apart, and return their scale, which for floats is 1."""
    scale = choose_scale(values, count, within) if is_fixed(words) else ONE
    factor = splat(ONE / scale)
    for index in range(0, count, LANES):
        put(words, stride, index, keep_first(load(values, index), count - index, 0) * factor, count - index)
    return scale
