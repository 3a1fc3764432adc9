"""A mixture of MLPs, of which a router chooses a few for each row."""

from typing import NamedTuple

from lockstep.workers.ops.elementwise import Activation, activate
from lockstep.workers.ops.linear import Matrices, linear
from lockstep.workers.ops.operation import Rows, Tensor, operation

TINY = 1e-20
"""Keeps a sum of sigmoids from being 0."""


class Routing(NamedTuple):
    num_experts: int
    experts_per_token: int
    renormalized: bool
    """Whether the chosen experts' probabilities are scaled to add up to one."""
    sigmoid: bool = False
    """Whether an expert's probability is the sigmoid of its score, rather than the softmax of all."""
    groups: int = 1
    groups_per_token: int = 1
    """A row chooses only from the groups of experts whose best two are best together."""
    others_before: int = 0
    others_after: int = 0
    """How many of the first experts, and of the last, other ranks hold."""

    @property
    def held(self) -> range:
        return range(self.others_before, self.num_experts - self.others_after)

    def holding(self, held: range) -> "Routing":
        return self._replace(others_before=held.start, others_after=self.num_experts - held.stop)


@operation(capturable=False)
def mix_experts(
    x: Rows,
    scores: Rows,
    gate_up: Matrices,
    down: Matrices,
    routing: Routing,
    activation: Activation,
    gated: bool,
    adjustments: Tensor,
) -> Rows:
    """Run each row through its best experts, and weigh their outputs by their probabilities.

    The matrices are those of `routing.held`, and a choice of any other expert adds nothing.
    `adjustments` is [2, experts]: what is added to a sigmoid only for choosing, and what multiplies each output.
    The lower expert wins a tie. A row's sum must not depend on the other rows.
    """
    chosen, probabilities = _route(scores.float(), routing, adjustments)
    mixed = x.new_zeros(x.shape, dtype=probabilities.dtype)
    for expert in chosen.unique().tolist():
        if expert in routing.held:
            own, (rows, places) = routing.held.index(expert), (chosen == expert).nonzero(as_tuple=True)
            inner = activate.definition(linear.definition(x[rows], gate_up[own]), activation, gated)
            mixed[rows] += probabilities[rows, places, None] * linear.definition(inner, down[own])
    return mixed.to(x.dtype)


@operation()
def zeros_like(x: Rows) -> Rows:
    """The term of a rank that holds no expert."""
    return x.new_zeros(x.shape)


def _route(scores: Tensor, routing: Routing, adjustments: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = scores.sigmoid() if routing.sigmoid else scores.softmax(1)
    merits = probabilities + adjustments[0] if routing.sigmoid else scores
    if routing.groups_per_token < routing.groups:
        by_group = merits.unflatten(1, (routing.groups, -1))
        ranks = by_group.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        merits = by_group.masked_fill(ranks[..., None] >= routing.groups_per_token, -float("inf")).flatten(1)
    chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.experts_per_token]
    probabilities = probabilities.gather(1, chosen)
    if routing.renormalized:
        probabilities /= probabilities.sum(1, keepdim=True) + TINY
    return chosen, probabilities * adjustments[1, chosen]
