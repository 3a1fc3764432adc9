"""The ways to lay a model out on a cluster of like nodes, best first. This counts bytes, and has no model of speed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.slices import Shard
from lockstep.workers.planning.drafter import most_ranks_with_drafter
from lockstep.workers.planning.fit import USEFUL_CONTEXT, Fit
from lockstep.workers.planning.footprint import weight_bytes
from lockstep.workers.planning.network import Traffic, count_traffic
from lockstep.workers.planning.stages import StageBalancer, stage_starts

ROOMY_REQUESTS = 32
"""A layout has room to spare if it holds this many requests of `USEFUL_CONTEXT`, or one as long as them all."""
_IDLE_SHARE = 1 / 8
"""A layout that leaves so many of the GPUs idle is wasteful."""
_SLIVER = 512
_EXPERTS_A_RANK = 4
"""Experts are kept whole if a slice would be narrower than `_SLIVER`, and a rank gets enough to even out its load."""
_MOST_TRIES = 16
"""Of numbers of stages, or of nodes for one stage."""


class ClusterShape(NamedTuple):
    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


class Fixed(NamedTuple):
    """What the operator has chosen already. The `Fit` that the search starts from has those choices."""

    size: bool = False
    stages: bool = False
    experts: bool = False
    context: bool = False
    groups: int | None = None


@dataclass(frozen=True)
class Layout:
    fit: Fit
    cluster: ClusterShape
    fixed: Fixed

    @property
    def keeps_stages_on_nodes(self) -> bool:
        return self._whole_stages >= self.fit.config.stages * (self.fixed.groups or 1)

    @property
    def groups(self) -> int:
        whole, split = self._whole_stages // self.fit.config.stages, self.cluster.gpus // self.fit.world_size
        return self.fixed.groups or whole or split

    @property
    def gpus(self) -> int:
        return self.groups * self.fit.world_size

    @property
    def is_wasteful(self) -> bool:
        return self.fixed.groups is None and self.gpus <= (1 - _IDLE_SHARE) * self.cluster.gpus

    @property
    def fits(self) -> bool:
        longest = self.fit.config.max_model_len
        return self.fit.context >= (longest if self.fixed.context else min(USEFUL_CONTEXT, longest))

    @cached_property
    def is_roomy(self) -> bool:
        fit, longest = self.fit, self.fit.config.max_model_len
        return (
            self.fits
            and fit.context >= min(ROOMY_REQUESTS * USEFUL_CONTEXT, longest)
            and fit.requests(min(USEFUL_CONTEXT, longest)) >= min(ROOMY_REQUESTS, fit.config.max_num_seqs)
        )

    @property
    def traffic(self) -> Traffic:
        """Of a group that starts on an empty node."""
        size, stages, seats = self.fit.size, self.fit.config.stages, self.cluster.gpus_per_node
        seats -= seats % size if self._whole_stages >= stages else 0
        nodes = [[(stage * size + rank) // seats for rank in range(size)] for stage in range(stages)]
        return count_traffic(self.fit.spec, self.fit.config, nodes)

    @property
    def drawbacks(self) -> tuple[int, ...]:
        """The weightiest first. Of two layouts the one with less is better."""
        fit, is_split = self.fit, not self.keeps_stages_on_nodes
        cramped = 0 if self.is_roomy else 1 + self.cluster.gpus - fit.world_size
        idle = self.cluster.gpus - self.gpus if self.is_wasteful else 0
        return not self.fits, is_split, cramped, idle, fit.config.stages, fit.world_size

    @property
    def _whole_stages(self) -> int:
        return self.cluster.nodes * (self.cluster.gpus_per_node // self.fit.size)


def find_layouts(given: Fit, cluster: ClusterShape, fixed: Fixed) -> list[Layout]:
    """Return the best for each size of stage that divides a node, and the best with one stage over several nodes."""
    search, seats = _Search(given, cluster, fixed), cluster.gpus_per_node
    if fixed.size:
        kinds = [search.with_more_stages(given.size)]
    else:
        sizes = range(1, min(seats, given.spec.num_heads) + 1)
        kinds = [search.with_more_stages(size) for size in sizes if seats % size == 0]
        kinds.append(search.over_more_nodes())
    return sorted(filter(None, map(_take_best, kinds)), key=lambda each: each.drawbacks)


def _take_best(layouts: Iterator[Layout]) -> Layout | None:
    """They come from the smallest on, so none after one without drawbacks is better."""
    tried: list[Layout] = []
    for layout in layouts:
        tried.append(layout)
        if (layout.is_roomy and not layout.is_wasteful) or len(tried) == _MOST_TRIES:
            break
    return min(tried, key=lambda each: each.drawbacks, default=None)


class _Search:
    def __init__(self, given: Fit, cluster: ClusterShape, fixed: Fixed) -> None:
        self._given, self._cluster, self._fixed = given, cluster, fixed
        self._balancer = StageBalancer(given.spec, given.config)
        self._most_ranks = cluster.gpus // (fixed.groups or 1)
        self._fewest_ranks = -(-weight_bytes(given.spec, Shard(), given.config) // given.memory_bytes)

    def with_more_stages(self, size: int) -> Iterator[Layout]:
        most = min(self._most_ranks // size, len(stage_starts(self._given.spec)))
        counts = range(max(1, min(-(-self._fewest_ranks // size), most)), most + 1)
        for stages in [self._given.config.stages] if self._fixed.stages else counts:
            yield from self._lay_out(size, stages)

    def over_more_nodes(self) -> Iterator[Layout]:
        seats, stages = self._cluster.gpus_per_node, self._given.config.stages
        most = min(self._most_ranks // stages, most_ranks_with_drafter(self._given.spec, self._given.config)) // seats
        for nodes in range(max(2, min(-(-self._fewest_ranks // (seats * stages)), most)), most + 1):
            yield from self._lay_out(nodes * seats, stages)

    def _lay_out(self, size: int, stages: int) -> Iterator[Layout]:
        """Yield the layout, if the cluster has the GPUs for it and the model the heads."""
        spec, config = self._given.spec, self._given.config
        if stages != config.stages:
            config = replace(config, stage_layers=self._balancer.cut(stages))
        if size > 1 and not self._fixed.experts and any(_is_cut_to_slivers(each, size) for each in spec.experts):
            spec, config = (
                spec.with_expert_parallel(),
                replace(config, model=replace(config.model, expert_parallel=True)),
            )
        if size * stages <= self._most_ranks and size <= most_ranks_with_drafter(spec, config):
            yield Layout(replace(self._given, spec=spec, config=config, size=size), self._cluster, self._fixed)


def _is_cut_to_slivers(experts: Experts, ranks: int) -> bool:
    return experts.inner_size < _SLIVER * ranks and experts.routing.num_experts >= _EXPERTS_A_RANK * ranks
