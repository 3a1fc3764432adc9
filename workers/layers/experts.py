"""A mixture of experts. Every rank holds a run of every expert, so the load is even whichever are chosen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard, Slice, Slices, whole
from lockstep.workers.layers.sublayer import MINIATURE_SIZE, Forward, Sublayer
from lockstep.workers.ops.elementwise import Activation, add, gate
from lockstep.workers.ops.experts import Routing, mix_experts
from lockstep.workers.ops.linear import linear, linear_to_float32
from lockstep.workers.ops.operation import Rows, Tensor


@dataclass(frozen=True)
class Experts(Sublayer):
    routing: Routing
    inner_size: int
    """Of one expert."""
    activation: Activation
    gated: bool = True
    biased: bool = False
    """Whether the router and the experts have biases."""
    scale: float = 1.0
    """Multiplies the chosen experts' outputs."""
    scales_each: bool = False
    """Whether each expert also has a learned scale."""
    shared: Mlp | None = None
    """An expert that every token takes."""
    gates_shared: bool = False
    expert_parallel: bool = False
    """Whether a rank holds a run of whole experts. A shared expert is sliced either way."""

    @property
    def most_ranks(self) -> int:
        return min(self.inner_size, (self.shared or self).inner_size)

    @property
    def first_roles(self) -> tuple[str, ...]:
        return ("expert_gate", "expert_up") if self.gated else ("expert_up",)

    def miniature(self, shard: Shard) -> Self:
        """Every expert is chosen: at a near tie between two, rounding alone would change the result."""
        routing = Routing(2, 2, self.routing.renormalized, self.routing.sigmoid)
        shared = self.shared and self.shared.miniature(shard)
        return replace(self, inner_size=MINIATURE_SIZE, routing=routing, shared=shared)

    def working_width(self, hidden_size: int, shard: Shard) -> int:
        routed = self.routing.experts_per_token * (3 * len(shard.split_aligned(self.inner_size).part) + hidden_size)
        return routed + (self.shared.working_width(hidden_size, shard) if self.shared else 0)

    def slices(self, hidden_size: int, shard: Shard) -> Slices:
        hidden, inner, count = whole(hidden_size), shard.split_aligned(self.inner_size), self.routing.num_experts
        slices = {
            "router": Slice(whole(count), hidden, self.biased, quantizable=False),
            **dict.fromkeys(self.first_roles, Slice(inner, hidden, self.biased, experts=count)),
            "expert_down": Slice(hidden, inner, self.biased and shard.adds_biases, experts=count),
        }
        if self.routing.sigmoid:
            slices["choice_bias"] = Slice(whole(count), is_counted=False)
        if self.scales_each:
            slices["expert_scales"] = Slice(whole(count))
        if self.gates_shared:
            slices["shared_weight"] = Slice(whole(1), hidden, quantizable=False)
        return slices | (self.shared.slices(hidden_size, shard) if self.shared else {})

    def load(self, parts: Parts) -> Forward:
        run, routed = parts.ops.run, self.load_routed(parts)
        if self.shared is None:
            return lambda x: routed(x, x)
        shared = self.shared.load(parts)
        if not self.gates_shared:
            return lambda x: run(add, routed(x, x), shared(x))
        weight = parts.matrix("shared_weight")
        return lambda x: run(add, routed(x, x), run(gate, shared(x), run(linear, x, weight), "sigmoid"))

    def load_routed(self, parts: Parts) -> Callable[[Rows, Rows], Rows]:
        """Return what takes the experts' input and the router's."""
        score = linear_to_float32 if self.routing.sigmoid or self.scales_each else linear  # As they were trained.
        run, router, adjustments = parts.ops.run, parts.matrix("router", operation=score), self._load_adjustments(parts)
        first = parts.experts(*self.first_roles, operation=mix_experts)
        down = parts.experts("expert_down", operation=mix_experts)

        def forward(x: Rows, routed_by: Rows) -> Rows:
            scores = run(score, routed_by, router)
            return run(mix_experts, x, scores, first, down, self.routing, self.activation, self.gated, adjustments)

        return forward

    def _load_adjustments(self, parts: Parts) -> Tensor:
        """See `mix_experts`."""
        count = self.routing.num_experts
        biases = parts.floats("choice_bias") if self.routing.sigmoid else np.zeros(count)
        scales = parts.floats("expert_scales") if self.scales_each else np.ones(count)
        held: Tensor = parts.ops.load_vector(np.stack([biases, self.scale * scales]), mix_experts)
        return held
