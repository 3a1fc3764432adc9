"""A mixture of gated MLPs, of which a router chooses a few for each row."""

from typing import TYPE_CHECKING, Any, NamedTuple

from lockstep.workers.ops.elementwise import Activation, activate
from lockstep.workers.ops.linear import linear
from lockstep.workers.ops.operation import Rows, operation

if TYPE_CHECKING:
    from lockstep.workers.ops.tensors import Matrices
else:
    Matrices = Any


class Routing(NamedTuple):
    num_experts: int
    experts_per_token: int
    renormalized: bool
    """Whether the chosen experts' probabilities are scaled to add up to one."""


@operation(capturable=False)
def mix_experts(
    x: Rows, scores: Rows, gate_up: Matrices, down: Matrices, routing: Routing, activation: Activation
) -> Rows:
    """Run each row through its highest-scoring experts, and weigh their outputs by the softmax of its scores.

    The lower expert wins a tie. A row's sum must not depend on the other rows.
    """
    chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : routing.experts_per_token]
    probabilities = scores.float().softmax(1).gather(1, chosen)
    if routing.renormalized:
        probabilities /= probabilities.sum(1, keepdim=True)
    mixed = x.new_zeros(x.shape, dtype=probabilities.dtype)
    for expert in chosen.unique().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        inner = activate.definition(linear.definition(x[rows], gate_up[expert]), activation, True)
        mixed[rows] += probabilities[rows, places, None] * linear.definition(inner, down[expert])
    return mixed.to(x.dtype)
