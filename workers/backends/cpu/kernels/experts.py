"""Routing in a mixture of experts. A choice is one row's sample of one expert: `per_row` of them, the best first."""

import math

from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.vectors import LANES, Pointer, at, fma, load, splat, store


def choose(
    thread: int,
    threads: int,
    rows: Pointer,
    scores: Pointer,
    stride: int,
    experts: int,
    per_row: int,
    renormalized: int,
    choices: Pointer,
    probabilities: Pointer,
) -> int:
    """Sample each row's experts, the lower on a tie, and their shares. Even with NaN scores they exist and differ."""
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        score, chosen = at(scores, row * stride), at(choices, row * per_row)
        for expert in range(experts):
            place = min(expert, per_row)
            while place > 0 and score[expert] > score[chosen[place - 1]]:
                if place < per_row:
                    chosen[place] = chosen[place - 1]
                place -= 1
            if place < per_row:
                chosen[place] = expert
        best, total = score[chosen[0]], 0.0
        for index in range(per_row if renormalized else experts):
            total += math.exp(score[chosen[index] if renormalized else index] - best)
        for index in range(per_row):
            probabilities[row * per_row + index] = math.exp(score[chosen[index]] - best) / total
    return 0


def group(
    thread: int,
    threads: int,
    rows: Pointer,
    experts: int,
    per_row: int,
    choices: Pointer,
    ends: Pointer,
    sources: Pointer,
    places: Pointer,
) -> int:
    """Sort the choices by expert. Give each its place, each place its row, and each expert the end of its places."""
    if thread == 0:
        for expert in range(experts):
            ends[expert] = 0
        for choice in range(rows[0] * per_row):
            ends[choices[choice]] += 1
        start = 0
        for expert in range(experts):
            ends[expert], start = start, start + ends[expert]
        for choice in range(rows[0] * per_row):
            place = ends[choices[choice]]
            places[choice], sources[place], ends[choices[choice]] = place, choice // per_row, place + 1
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
                total = fma(splat(probabilities[choice]), load(x, places[choice] * stride + index), total)
            store(out, row * stride + index, total)
    return 0
