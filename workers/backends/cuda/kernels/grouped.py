"""A layer's experts by PyTorch's grouped product, which wants each expert's rows next to each other."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lockstep.workers.backends.cuda.kernels.jit import ceil_div, jit, jit_varying, run_time_range
from lockstep.workers.backends.cuda.kernels.routing import Routes

_ALIGNMENT_BYTES = 16
_AT_ONCE = 256
_COLUMNS_AT_ONCE = 1024


class Groups(NamedTuple):
    """The choices, sorted by expert. The results of places after the last expert's end mean nothing."""

    ends: Tensor
    tokens: Tensor
    """By place."""
    places: Tensor
    """By choice."""
    wanted: Tensor | None
    """As `Routes.wanted`, but by place."""

    def gather(self, x: Tensor) -> Tensor:
        """Return the row of `x` for each place."""
        if self.wanted is None:
            return x.index_select(0, self.tokens)
        out, width = x.new_empty((len(self.tokens), x.shape[1])), x.shape[1]
        _gather[len(out), ceil_div(width, _COLUMNS_AT_ONCE)](x, self.tokens, out, WIDTH=width, COLUMNS=_COLUMNS_AT_ONCE)
        return out

    def multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        return functional.grouped_mm(x, weights.mT, offs=self.ends)


def suits_grouped_mm(weights: Tensor) -> bool:
    return all(size * weights.itemsize % _ALIGNMENT_BYTES == 0 for size in weights.shape[1:])


def sort_choices(routes: Routes) -> Groups:
    (experts, tokens), per_token = routes.members.shape, routes.chosen.shape[1]
    ends, skips = routes.counts.cumsum(0, dtype=torch.int32), routes.wanted is not None
    by_place, places = (torch.full_like(routes.chosen, unused).view(-1) for unused in (-1 if skips else 0, 0))
    _sort_choices[(experts,)](
        routes.members, routes.counts, ends, by_place, places, tokens, PER_TOKEN=per_token, AT_ONCE=_AT_ONCE
    )
    return Groups(ends, by_place, places, by_place if skips else None)


@jit
def _gather(x: tl.tensor, tokens: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.load(tokens + place).to(tl.int64)
    inside = (columns < WIDTH) & (token >= 0)
    tl.store(out + place * WIDTH + columns, tl.load(x + token * WIDTH + columns, inside), inside)


@jit_varying("token_count")
def _sort_choices(
    members: tl.tensor,
    counts: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    token_count: tl.tensor,
    PER_TOKEN: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    expert = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + expert)
    start = tl.load(ends + expert) - count
    for first in run_time_range(0, count, AT_ONCE):
        nth = first + tl.arange(0, AT_ONCE)
        choices = tl.load(members + expert * token_count + nth, nth < count, 0)
        tl.store(tokens + start + nth, choices // PER_TOKEN, nth < count)
        tl.store(places + choices, start + nth, nth < count)
