"""A drafter as a second model on each rank: its shape, its settings, and the bytes that it takes.

Its cache has a page for each block of the model's pool, and follows one of the model's block tables. So the controller
allocates nothing for it, and a prefix that is cached for the model is cached for the drafter.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.planning import footprint
from lockstep.workers.protocol.cache_kinds import PagedKv
from lockstep.workers.protocol.cache_layout import CacheLayout, lay_out_cache
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.mtp import head_alone, with_head
from lockstep.workers.specs.sharding import most_ranks


@dataclass(frozen=True)
class _DraftModelSpec(ModelSpec):
    @cached_property
    def cache(self) -> CacheLayout:
        """All layers follow one table, even those with a window."""
        return lay_out_cache(tuple(PagedKv() if layer.mixer else None for layer in self.layers))


class DrafterSetup(NamedTuple):
    config: WorkerConfig
    spec: ModelSpec


def set_up_drafter(spec: ModelSpec, config: WorkerConfig) -> DrafterSetup:
    """Return what the drafter's back end is built from, given the model's."""
    drafter, config = config.drafter, replace(config, enable_lora=False, max_draft_tokens=1)
    assert drafter is not None
    if drafter.model is None:
        return DrafterSetup(replace(config, model=replace(config.model, vision=False)), head_alone(spec))
    own = fetch_spec(drafter.model)
    quantization = None if own.quantization else drafter.quantization or config.quantization
    config = replace(config, model=drafter.model, weights=drafter.weights, quantization=quantization, drafter=None)
    return DrafterSetup(config, _DraftModelSpec(**{name: getattr(own, name) for name in own.__dataclass_fields__}))


def followed_table(spec: ModelSpec) -> int | None:
    """Return the first of a model's block tables that keeps all of a sequence's blocks."""
    return next((index for index, kind in enumerate(spec.cache.kinds) if kind.keeps_all_blocks), None)


def most_ranks_with_drafter(spec: ModelSpec, config: WorkerConfig) -> int:
    return min(most_ranks(spec), most_ranks(set_up_drafter(spec, config).spec if config.drafter else spec))


def drafter_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> tuple[int, int, int]:
    """Count what a drafter adds to a rank's weights, to its working memory, and to each block."""
    if config.drafter is None or not spec.is_last_stage:
        return 0, 0, 0
    own_config, own = set_up_drafter(spec, config)
    if config.drafter.model is None:
        stored, without = (footprint.weight_bytes(each, shard, own_config) for each in (with_head(spec), spec))
        weights = stored - without
    else:
        weights = footprint.weight_bytes(own, shard, own_config)
    working = footprint.working_bytes(own, shard, own_config) - footprint.INTERPRETER_BYTES * (config.device == "cpu")
    return weights, working, footprint.block_bytes(own, shard, own_config)
