"""Routing in a mixture of experts. A choice is a row and one of its experts: `per_row` of them, the best first."""

import math
from typing import Any

import numpy as np

from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.vectors import LANES, Pointer, at, fma, load, record_at, splat, store
from lockstep.workers.ops.experts import TINY, Routing

ROUTING = np.dtype([(name, np.int64) for name in Routing._fields])


@subroutine
def _list_best(merits: Pointer, count: int, wanted: int, best: Pointer) -> None:
    """The lower index wins a tie. Even with NaN merits they exist and differ."""
    for index in range(count):
        place = min(index, wanted)
        while place > 0 and merits[index] > merits[best[place - 1]]:
            if place < wanted:
                best[place] = best[place - 1]
            place -= 1
        if place < wanted:
            best[place] = index


@subroutine
def _drop_groups(merits: Pointer, routing: Any, by_group: Pointer) -> None:
    size = routing.num_experts // routing.groups
    for group in range(routing.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        by_group[group] = best + second
    for group in range(routing.groups):
        ahead = 0
        for other in range(routing.groups):
            ahead += by_group[other] > by_group[group] or (by_group[other] == by_group[group] and other < group)
        for expert in range(group * size, (group + 1) * size) if ahead >= routing.groups_per_token else range(0):
            merits[expert] = -math.inf


@subroutine
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def choose(
    thread: int,
    threads: int,
    rows: Pointer,
    scores: Pointer,
    stride: int,
    routings: Pointer,
    adjustments: Pointer,
    scratch: Pointer,
    choices: Pointer,
    probabilities: Pointer,
) -> int:
    """Choose each row's experts, and their shares. A thread needs two values of `scratch` for each expert."""
    routing = record_at(routings, 0)
    experts, per_row, sigmoid = routing.num_experts, routing.experts_per_token, routing.sigmoid
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        score, chosen, shares = at(scores, row * stride), at(choices, row * per_row), at(probabilities, row * per_row)
        merits = at(scratch, thread * 2 * experts) if sigmoid else score
        for expert in range(experts * sigmoid):
            merits[expert] = _sigmoid(score[expert]) + adjustments[expert]
        if routing.groups_per_token < routing.groups:
            _drop_groups(merits, routing, at(merits, experts))
        _list_best(merits, experts, per_row, chosen)
        best, total = score[chosen[0]], TINY
        for index in range(per_row):
            shares[index] = _sigmoid(score[chosen[index]]) if sigmoid else math.exp(score[chosen[index]] - best)
            total += shares[index]
        if not routing.renormalized:
            total = 1.0 if sigmoid else 0.0
            for expert in range(0 if sigmoid else experts):
                total += math.exp(score[expert] - best)
        for index in range(per_row):
            shares[index] *= adjustments[experts + chosen[index]] / total
    return 0


def group(
    thread: int,
    threads: int,
    rows: Pointer,
    first_expert: int,
    experts: int,
    per_row: int,
    choices: Pointer,
    ends: Pointer,
    sources: Pointer,
    places: Pointer,
) -> int:
    """Sort the choices by expert. Give each its place, each place its row, and each expert the end of its places.

    The rank holds `experts` from `first_expert` on. A choice of any other has the place -1.
    """
    if thread == 0:
        for expert in range(experts):
            ends[expert] = 0
        for choice in range(rows[0] * per_row):
            if 0 <= choices[choice] - first_expert < experts:
                ends[choices[choice] - first_expert] += 1
        start = 0
        for expert in range(experts):
            ends[expert], start = start, start + ends[expert]
        for choice in range(rows[0] * per_row):
            own, places[choice] = choices[choice] - first_expert, -1
            if 0 <= own < experts:
                place = ends[own]
                places[choice], sources[place], ends[own] = place, choice // per_row, place + 1
    return 0


def combine(
    thread: int,
    threads: int,
    rows: Pointer,
    per_row: int,
    places: Pointer,
    probabilities: Pointer,
    width: int,
    stride: int,
    x: Pointer,
    out: Pointer,
) -> int:
    """Add up each row's shares of its experts' outputs, in the order of its choices."""
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        for index in range(0, width, LANES):
            total = splat(0)
            for choice in range(row * per_row, (row + 1) * per_row):
                if places[choice] >= 0:
                    total = fma(splat(probabilities[choice]), load(x, places[choice] * stride + index), total)
            store(out, row * stride + index, total)
    return 0


def clear(thread: int, threads: int, rows: Pointer, stride: int, out: Pointer) -> int:
    first_row, end_row = share(thread, threads, rows[0])
    for index in range(first_row * stride, end_row * stride, LANES):
        store(out, index, splat(0))
    return 0
