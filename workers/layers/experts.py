"""A mixture of experts. Every rank holds a run of every expert, so the load is even whichever are chosen."""

from dataclasses import dataclass, replace
from typing import Self

from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard, Slice, Slices, whole
from lockstep.workers.layers.sublayer import MINIATURE_SIZE, Forward, Sublayer
from lockstep.workers.ops.elementwise import Activation
from lockstep.workers.ops.experts import Routing, mix_experts
from lockstep.workers.ops.linear import linear
from lockstep.workers.ops.operation import Rows


@dataclass(frozen=True)
class Experts(Sublayer):
    routing: Routing
    inner_size: int
    """Of one expert."""
    activation: Activation

    @property
    def most_ranks(self) -> int:
        return self.inner_size

    def miniature(self, shard: Shard) -> Self:
        """Every expert is chosen: at a near tie between two, rounding alone would change the result."""
        return replace(self, inner_size=MINIATURE_SIZE, routing=Routing(2, 2, self.routing.renormalized))

    def working_width(self, hidden_size: int, shard: Shard) -> int:
        return self.routing.experts_per_token * (3 * len(shard.split_aligned(self.inner_size).part) + hidden_size)

    def slices(self, hidden_size: int, shard: Shard) -> Slices:
        hidden, inner, count = whole(hidden_size), shard.split_aligned(self.inner_size), self.routing.num_experts
        return {
            "router": Slice(whole(count), hidden, quantizable=False),
            "expert_gate": Slice(inner, hidden, experts=count),
            "expert_up": Slice(inner, hidden, experts=count),
            "expert_down": Slice(hidden, inner, experts=count),
        }

    def load(self, parts: Parts) -> Forward:
        run, router = parts.ops.run, parts.matrix("router")
        gate_up = parts.experts("expert_gate", "expert_up", operation=mix_experts)
        down = parts.experts("expert_down", operation=mix_experts)

        def forward(x: Rows) -> Rows:
            return run(mix_experts, x, run(linear, x, router), gate_up, down, self.routing, self.activation)

        return forward
