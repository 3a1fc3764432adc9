"""A mixture of experts.

By default every rank holds a slice of every expert, so the load is even whichever are chosen. With `expert_parallel`
it holds a run of whole experts. Either way it routes every row, and the layer's all-reduce adds the ranks' terms up.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Axis, Shard, Slice, Slices, whole
from lockstep.workers.layers.sublayer import MINIATURE_SIZE, Forward, Sublayer
from lockstep.workers.ops.elementwise import Activation, add, gate
from lockstep.workers.ops.experts import Routing, mix_experts, zeros_like
from lockstep.workers.ops.linear import linear, linear_to_float32
from lockstep.workers.ops.operation import Rows, Tensor

EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")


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
        routed = sys.maxsize if self.expert_parallel else self.inner_size
        return min(routed, self.shared.most_ranks) if self.shared else routed

    @property
    def first_roles(self) -> tuple[str, ...]:
        return ("expert_gate", "expert_up") if self.gated else ("expert_up",)

    def routing_on(self, shard: Shard) -> Routing:
        """Return the routing with the experts that the rank holds. With more ranks than experts, some hold none."""
        routing = self.routing
        return routing.holding(shard.split(routing.num_experts).part) if self.expert_parallel else routing

    def miniature(self, shard: Shard) -> Self:
        """Every expert is chosen: at a near tie between two, rounding alone would change the result."""
        own = self.routing_on(shard)
        others = int(len(own.held) < own.num_experts)
        count = others + 2 * bool(own.held)
        routing = Routing(count, count, own.renormalized, own.sigmoid, others_before=others)
        shared = self.shared and self.shared.miniature(shard)
        return replace(self, inner_size=MINIATURE_SIZE, routing=routing, shared=shared, expert_parallel=False)

    def working_width(self, hidden_size: int, shard: Shard) -> int:
        """Any of a row's choices may be the rank's, so there is room for them all."""
        choices = self.routing.experts_per_token if self.routing_on(shard).held else 0
        routed = max(hidden_size, choices * (3 * len(self._inner(shard).part) + hidden_size))
        return routed + (self.shared.working_width(hidden_size, shard) if self.shared else 0)

    def slices(self, hidden_size: int, shard: Shard) -> Slices:
        slices = self._routed_slices(whole(hidden_size), shard) if self.routing_on(shard).held else {}
        if self.gates_shared:
            slices["shared_weight"] = Slice(whole(1), whole(hidden_size), quantizable=False)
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
        run, routing = parts.ops.run, self.routing_on(parts.shard)
        if not routing.held:
            return lambda x, routed_by: run(zeros_like, x)
        score = linear_to_float32 if self.routing.sigmoid or self.scales_each else linear  # As they were trained.
        router, adjustments = parts.matrix("router", operation=score), self._load_adjustments(parts)
        first = parts.experts(*self.first_roles, operation=mix_experts)
        down = parts.experts("expert_down", operation=mix_experts)

        def forward(x: Rows, routed_by: Rows) -> Rows:
            scores = run(score, routed_by, router)
            return run(mix_experts, x, scores, first, down, routing, self.activation, self.gated, adjustments)

        return forward

    def _inner(self, shard: Shard) -> Axis:
        return whole(self.inner_size) if self.expert_parallel else shard.split_aligned(self.inner_size)

    def _routed_slices(self, hidden: Axis, shard: Shard) -> Slices:
        inner, everyone, held = self._inner(shard), whole(self.routing.num_experts), self.routing_on(shard).held
        adds_biases = self.biased and (self.expert_parallel or shard.adds_biases)
        slices = {
            "router": Slice(everyone, hidden, self.biased, quantizable=False),
            **dict.fromkeys(self.first_roles, Slice(inner, hidden, self.biased, len(held), held.start)),
            "expert_down": Slice(hidden, inner, adds_biases, len(held), held.start),
        }
        if self.routing.sigmoid:
            slices["choice_bias"] = Slice(everyone, is_counted=False)
        if self.scales_each:
            slices["expert_scales"] = Slice(everyone)
        return slices

    def _load_adjustments(self, parts: Parts) -> Tensor:
        """See `mix_experts`."""
        count = self.routing.num_experts
        biases = parts.floats("choice_bias") if self.routing.sigmoid else np.zeros(count)
        scales = parts.floats("expert_scales") if self.scales_each else np.ones(count)
        held: Tensor = parts.ops.load_vector(np.stack([biases, self.scale * scales]), mix_experts)
        return held
