"""Passes over one row of logits. Each keeps a result for every lane, and reduces across lanes once."""

import triton.language as tl

from lockstep.workers.backends.cuda.kernels.jit import jit, power_of_two

FLOAT_MAX = tl.constexpr(3.4028234663852886e38)


def pass_options(vocab_size: int) -> dict[str, int]:
    """One program has a whole row, so it is made wide: a pass costs little more than its loads' latency."""
    lanes = min(power_of_two(vocab_size), 8192)
    return {"VOCAB": vocab_size, "LANES": lanes, "num_warps": max(1, lanes // 512)}


@jit
def best_of_lanes(best: tl.tensor, best_id: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Return the highest value, and the lowest id that has it."""
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, best_id, VOCAB - 1))


@jit
def next_best(
    row: tl.tensor, last: tl.tensor, last_id: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """Return the value and id that follow `last` and `last_id`, going down by value and then up by id."""
    best = tl.full([LANES], float("-inf"), tl.float32)
    best_id = tl.zeros([LANES], tl.int32)
    for first in range(0, VOCAB, LANES):
        ids = first + tl.arange(0, LANES)
        x = tl.load(row + ids, ids < VOCAB, float("-inf")).to(tl.float32)
        better = (x > best) & ((x < last) | ((x == last) & (ids > last_id)))
        best, best_id = tl.where(better, x, best), tl.where(better, ids, best_id)
    return best_of_lanes(best, best_id, VOCAB)


@jit
def kth_highest(
    row: tl.tensor, k: tl.tensor, highest: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Bisect for the `k`th highest value. Each bound moves on to a value of the row, which saves passes."""
    low, high = tl.full([], -FLOAT_MAX, tl.float32), highest
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        counts = tl.zeros([LANES], tl.int32)
        above = tl.full([LANES], float("inf"), tl.float32)
        below = tl.full([LANES], float("-inf"), tl.float32)
        for first in range(0, VOCAB, LANES):
            ids = first + tl.arange(0, LANES)
            x = tl.load(row + ids, ids < VOCAB, float("-inf"))
            counts += (x >= pivot).to(tl.int32)
            above = tl.where(x >= pivot, tl.minimum(above, x), above)
            below = tl.where(x >= pivot, below, tl.maximum(below, x))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count < k, tl.max(below), tl.where(count == k, low, high))
    return low
