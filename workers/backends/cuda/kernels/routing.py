"""Choosing each token's experts, listing each expert's tokens, and adding up what the experts give.

Every shape follows from the number of tokens alone, so a graph can hold all of it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import (
    FLOAT_MAX,
    ceil_div,
    jit,
    jit_varying,
    power_of_two,
    run_time_range,
)
from lockstep.workers.ops.experts import TINY, Routing

_AT_ONCE = 1024
_TINY = tl.constexpr(TINY)


class Routes(NamedTuple):
    """A choice is a token and one of its experts. Its number is its place in `chosen`."""

    chosen: Tensor
    """[tokens, experts a token], best first, as are `probabilities`. It counts the rank's experts: another is -1."""
    probabilities: Tensor
    members: Tensor
    """[the rank's experts, tokens]: the first `counts` of each row are that expert's choices."""
    counts: Tensor
    num_experts: int
    """On all ranks together."""

    @property
    def wanted(self) -> Tensor | None:
        """Negative for each choice that a kernel should skip. None if the rank has all the experts."""
        return self.chosen if len(self.counts) < self.num_experts else None


def route(scores: Tensor, how: Routing, adjustments: Tensor) -> Routes:
    """A row whose scores are not finite, as those of padding are not, goes to no expert and has shares of NaN."""
    (tokens, experts), per_token, held = scores.shape, how.experts_per_token, how.held
    chosen = scores.new_empty((tokens, per_token), dtype=torch.int32)
    probabilities = torch.empty_like(chosen, dtype=torch.float32)
    members, counts = chosen.new_empty((len(held), tokens)), chosen.new_empty(len(held))
    _choose[(tokens,)](
        *(scores, adjustments, chosen, probabilities, held.start, held.stop),
        EXPERTS=experts,
        PADDED=power_of_two(experts),
        PER_TOKEN=per_token,
        RENORMALIZED=how.renormalized,
        SIGMOID=how.sigmoid,
        GROUPS=how.groups,
        GROUPS_PER_TOKEN=how.groups_per_token,
        num_warps=1,
    )
    _list_members[(len(held),)](chosen, members, counts, tokens, PER_TOKEN=per_token, AT_ONCE=_AT_ONCE)
    return Routes(chosen, probabilities, members, counts, experts)


def route_heads(rows: int, heads: int, device: torch.device) -> Routes:
    """Return routes on which each head of each row goes to the expert of its number."""
    choices = torch.arange(rows * heads, dtype=torch.int32, device=device).view(rows, heads)
    counts = choices.new_full((heads,), rows)
    return Routes(choices % heads, torch.ones_like(choices), choices.T.contiguous(), counts, heads)


def mix(outputs: Tensor, routes: Routes, places: Tensor | None = None) -> Tensor:
    """Return each token's sum of its choices' `outputs` by their shares. `places` gives each choice's row."""
    (tokens, per_token), width = routes.probabilities.shape, outputs.shape[1]
    out = outputs.new_empty((tokens, width))
    _mix[tokens, ceil_div(width, _AT_ONCE)](
        outputs, places, routes.wanted, routes.probabilities, out, PER_TOKEN=per_token, WIDTH=width, COLUMNS=_AT_ONCE
    )
    return out


@jit
def find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Cut each expert's members into tiles, and return a tile's expert, its first member and the expert's count.

    Past the last tile the count is 0.
    """
    experts = tl.arange(0, PADDED)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = (sizes + (ROWS - 1)) // ROWS
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    first = (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    return expert.to(tl.int64), first, tl.sum(tl.where(experts == expert, sizes, 0))


@jit_varying("first_held", "stop_held")
def _choose(
    scores: tl.tensor,
    adjustments: tl.tensor,
    chosen: tl.tensor,
    probabilities: tl.tensor,
    first_held: tl.tensor,
    stop_held: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    RENORMALIZED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    x = tl.load(scores + token * EXPERTS + experts, experts < EXPERTS, 0.0).to(tl.float32)
    finite = tl.min((tl.abs(x) <= FLOAT_MAX).to(tl.int32)) != 0
    left = tl.where(experts < EXPERTS, tl.where(finite, x, 0.0), float("-inf"))
    if SIGMOID:
        weights = 1.0 / (1.0 + tl.exp(-left))
        left = weights + tl.load(adjustments + experts, experts < EXPERTS, float("-inf"))
    else:
        weights = tl.exp(left - tl.max(left))
    if GROUPS_PER_TOKEN < GROUPS:
        left = _drop_groups(left, experts, EXPERTS // GROUPS, GROUPS, GROUPS_PER_TOKEN)
    place = tl.full([PADDED], PER_TOKEN, tl.int32)
    for nth in range(PER_TOKEN):
        best = experts == tl.min(tl.where(left == tl.max(left), experts, PADDED))
        place, left = tl.where(best, nth, place), tl.where(best, float("-inf"), left)
    taken = place < PER_TOKEN
    if RENORMALIZED or not SIGMOID:
        weights /= tl.sum(tl.where(taken, weights, 0.0) if RENORMALIZED else weights) + _TINY
    weights *= tl.load(adjustments + EXPERTS + experts, experts < EXPERTS, 0.0)
    own = finite & (experts >= first_held) & (experts < stop_held)
    tl.store(chosen + token * PER_TOKEN + place, tl.where(own, experts - first_held, -1), taken)
    tl.store(probabilities + token * PER_TOKEN + place, tl.where(finite, weights, float("nan")), taken)


@jit
def _drop_groups(
    merits: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    groups, of_group = experts // SIZE, tl.full(merits.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, float("-inf"))
        best = tl.max(own)
        second = tl.max(tl.where(experts == tl.min(tl.where(own == best, experts, SIZE * GROUPS)), float("-inf"), own))
        of_group = tl.where(groups == group, best + second, of_group)
    kept = tl.full(merits.shape, float("-inf"), tl.float32)
    for _ in range(KEPT):
        taken = groups == tl.min(tl.where(of_group == tl.max(of_group), groups, GROUPS))
        kept, of_group = tl.where(taken, merits, kept), tl.where(taken, float("-inf"), of_group)
    return kept


@jit_varying("tokens")
def _list_members(
    chosen: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    PER_TOKEN: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    own = members + expert.to(tl.int64) * tokens
    count = tl.zeros([], tl.int32)
    for first in run_time_range(0, tokens * PER_TOKEN, AT_ONCE):
        choices = first + tl.arange(0, AT_ONCE)
        mine = (tl.load(chosen + choices, choices < tokens * PER_TOKEN, -1) == expert).to(tl.int32)
        tl.store(own + count + tl.cumsum(mine) - 1, choices, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@jit
def _mix(
    outputs: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    probabilities: tl.tensor,
    out: tl.tensor,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for nth in tl.static_range(PER_TOKEN):
        choice = token * PER_TOKEN + nth
        row = choice if places is None else tl.load(places + choice).to(tl.int64)
        inside = columns < WIDTH
        if wanted is not None:
            inside &= tl.load(wanted + choice) >= 0
        total += tl.load(probabilities + choice) * tl.load(outputs + row * WIDTH + columns, inside, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
