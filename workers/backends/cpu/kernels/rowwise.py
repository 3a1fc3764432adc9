"""Kernels that treat each row by itself. Vectors may run on into a row's padding."""

import math

from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    at,
    fma,
    keep_first,
    load,
    record_at,
    splat,
    store,
    sum_lanes,
)


def add_norm(
    thread: int,
    threads: int,
    rows: Pointer,
    width: int,
    stride: int,
    terms: Pointer,
    term_count: int,
    apart: int,
    rounds: Pointer,
    x: Pointer,
    residual: Pointer,
    add: int,
    centred: int,
    eps: Pointer,
    weight: Pointer,
    bias: Pointer,
) -> int:
    """residual = the terms' sum (+ residual, if `add`); x = its layer norm if `centred`, or else its RMS norm."""
    terms = at(terms, rounds[0] % 2 * term_count * apart)
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        values, sums = at(x, row * stride), at(residual, row * stride)
        total = splat(0)
        for index in range(0, width, LANES):
            vector = load(terms, row * stride + index)
            for term in range(1, term_count):
                vector = vector + load(terms, term * apart + row * stride + index)
            vector = keep_first(vector + load(sums, index) if add else vector, width - index, 0)
            store(sums, index, vector)
            total = total + vector
        mean = splat(sum_lanes(total) / width if centred else 0.0)
        squares = splat(0)
        for index in range(0, width, LANES):
            deviation = keep_first(load(sums, index) - mean, width - index, 0)
            squares = fma(deviation, deviation, squares)
        scale = splat(1 / math.sqrt(sum_lanes(squares) / width + eps[0]))
        for index in range(0, width, LANES):
            store(values, index, fma((load(sums, index) - mean) * scale, load(weight, index), load(bias, index)))
    return 0


def select_rows(
    thread: int,
    threads: int,
    rows: Pointer,
    wanted: Pointer,
    width: int,
    stride: int,
    x: Pointer,
    out: Pointer,
) -> int:
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        source = at(x, record_at(wanted, row).row * stride)
        for index in range(0, width, LANES):
            store(out, row * stride + index, load(source, index))
    return 0
