"""Whether a model fits on some hardware and, if not, what would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.slices import Shard
from lockstep.workers.planning import footprint
from lockstep.workers.planning.drafter import drafter_bytes, most_ranks_with_drafter
from lockstep.workers.planning.room import gpu_reserve_bytes, gpu_room_bytes, host_room_bytes, usable_blocks
from lockstep.workers.planning.stages import StageBalancer, stage_starts
from lockstep.workers.protocol.cache_layout import BlockDemand
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.quantization.scheme import OWN_SCHEMES
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import plan_shards
from lockstep.workers.specs.stages import stage_specs

USEFUL_CONTEXT = 4096
"""A remedy for weights that do not fit must leave room for this many tokens, or for the whole context."""
_MOST_STAGES_OFFERED = 16
_SPARE_BYTES = {"cpu": 200 * 2**20, "reference": 512 * 2**20, "cuda": 1024 * 2**20}


class RankBytes(NamedTuple):
    stage: int
    shard: Shard
    weights: int
    working: int
    block: int


class Remedy(NamedTuple):
    flags: str
    context: int
    ranks: int
    """Of a group, in all its stages."""


@dataclass(frozen=True)
class Fit:
    spec: ModelSpec
    config: WorkerConfig
    size: int
    """The ranks of each stage."""
    memory_bytes: int
    """Of each GPU, or of each host."""
    groups_on_host: int | None = None
    """How many whole groups share one host's memory. None gives each rank the whole of `memory_bytes`."""
    num_blocks_override: int | None = None
    spares: int = 0
    """Of each group."""
    only_stage: int | None = None
    """The one stage to count, if the others may have other hardware."""

    @property
    def world_size(self) -> int:
        return self.size * self.config.stages

    @cached_property
    def ranks(self) -> list[RankBytes]:
        """Stage by stage."""
        specs, shards = stage_specs(self.spec, self.config), plan_shards(self.spec, self.size)
        stages = range(len(specs)) if self.only_stage is None else [self.only_stage]
        return [RankBytes(stage, shard, *self._count(specs[stage], shard)) for stage in stages for shard in shards]

    @property
    def demand(self) -> BlockDemand:
        cache, config = self.spec.cache, self.config
        return BlockDemand(cache.kinds, config.block_size, config.max_num_batched_tokens, cache.states)

    @cached_property
    def num_blocks(self) -> int:
        """The group's pool; 0 if what the operator fixed is more than there is memory for."""
        config = self.config
        room = min((config.kv_cache_memory_bytes or self._room_bytes(rank)) // rank.block for rank in self.ranks)
        blocks = self.num_blocks_override or usable_blocks(config, self.demand, room)
        held = self._most_held([rank.weights + rank.working + (blocks + 1) * rank.block for rank in self.ranks])
        held += self.spares * (self.groups_on_host or 0) * self.spare_bytes
        return blocks if held + self.reserve_bytes <= self.memory_bytes else 0

    @property
    def kv_tokens(self) -> int:
        """How many tokens the pool holds for every layer."""
        return self.num_blocks // len(self.demand.kinds) * self.config.block_size

    @property
    def context(self) -> int:
        """The context that the server would advertise."""
        return self.demand.context(self.num_blocks, self.config.max_model_len)

    def requests(self, tokens: int) -> int:
        """Count the requests of `tokens` that run at once, if they share no prefix."""
        most, states = self.config.max_num_seqs, self.demand.states
        if states is not None:
            most = min(most, states.pages_beside(self.num_blocks, self.config.block_size) - 1)
        return min(most, self.num_blocks // self.demand.blocks(tokens))

    @property
    def reserve_bytes(self) -> int:
        config = self.config
        return gpu_reserve_bytes(self.world_size, config.stages) if config.backend == config.device == "cuda" else 0

    @property
    def spare_bytes(self) -> int:
        """The host memory of one spare. Kept memory is the ranks' own, and adds nothing."""
        return _SPARE_BYTES[self.config.backend]

    def shortfall(self) -> str | None:
        """Say why the weights cannot fit. This rests on no estimate, so what it refuses would surely fail."""
        weights, memory = self._most_held([rank.weights for rank in self.ranks]), show_bytes(self.memory_bytes)
        if self.config.device == "cpu":
            reason = f"the weights take {show_bytes(weights)} of a host that has {memory} for them"
            return reason if weights > self.memory_bytes else None
        which = "the fullest" if self.config.stages > 1 else "each"
        gpus = f"{which} of {self.world_size} GPUs" if self.world_size > 1 else "one GPU"
        needs = f"the weights take {show_bytes(weights)} of {gpus}"
        if self.config.kv_cache_memory_bytes or self.num_blocks_override:
            return f"{needs}, but a GPU has {memory}" if weights > self.memory_bytes else None
        share = self.config.gpu_memory_utilization
        allowed = max(0, int(self.memory_bytes * share) - self.reserve_bytes)
        limit = f"--gpu-memory-utilization {share:g} of {memory}, less {show_bytes(self.reserve_bytes)} in reserve"
        return f"{needs}, but only {show_bytes(allowed)} may be used ({limit})" if weights > allowed else None

    def remedies(self, context: int) -> list[Remedy]:
        """Return the least change of each kind that makes room for a sequence of `context` tokens."""
        found = (next((each for each in kind if each.context >= context), None) for kind in self._changes())
        return list(dict.fromkeys(each for each in found if each))

    def require_room(self) -> None:
        """Raise `ModelError`, with the numbers and what would fit, if the weights cannot."""
        if reason := self.shortfall():
            remedies = self.remedies(min(USEFUL_CONTEXT, self.config.max_model_len))
            advice = ", or ".join(remedy.flags for remedy in remedies)
            advice = f"It would with {advice}" if advice else "No flag would make it fit here: it needs more memory"
            raise ModelError(f"the model does not fit: {reason}. {advice}. `lockstep plan` shows the sums")

    def _count(self, spec: ModelSpec, shard: Shard) -> list[int]:
        sums = (footprint.weight_bytes, footprint.working_bytes, footprint.block_bytes)
        pairs = zip(sums, drafter_bytes(spec, shard, self.config), strict=True)
        return [count(spec, shard, self.config) + more for count, more in pairs]

    def _changes(self) -> Iterator[Iterator[Remedy]]:
        """Yield each kind of change, as attempts from the mildest on."""
        config, sizes = self.config, range(self.size + 1, most_ranks_with_drafter(self.spec, self.config) + 1)
        yield (self._attempt(size) for size in sizes)
        if not self.groups_on_host:
            yield self._more_stages()
        if self.spec.quantization is None:
            yield (self._attempt(self.size, quantization=mode) for mode in OWN_SCHEMES)
            if config.quantization != "int4":
                yield (self._attempt(size, quantization="int4") for size in (self.size, *sizes))
        if config.dtype == "float32":
            yield iter([self._attempt(self.size, dtype="auto")])
        if config.backend == "cuda" and not (self.spec.needs_float32 or self.spec.has_key_bias or self.spec.latent):
            yield iter([self._attempt(self.size, kv_cache_dtype="fp8")])
        if config.device == "cpu":
            blocks = self.demand.blocks(config.max_model_len) + 1
            gibibytes = -(-blocks * max(rank.block for rank in self.ranks) // 2**30)
            attempt = self._attempt(self.size, kv_cache_memory_bytes=gibibytes * 2**30)
            yield iter([attempt._replace(flags=f"--kv-cache-memory-bytes {gibibytes}GiB")])
        if self.groups_on_host:
            fewer = range(self.groups_on_host - 1, 0, -1)
            yield (replace(self, groups_on_host=n)._as_remedy(f"--data-parallel-size {n}") for n in fewer)

    def _more_stages(self) -> Iterator[Remedy]:
        balancer = StageBalancer(self.spec, self.config)
        for stages in range(self.config.stages + 1, min(_MOST_STAGES_OFFERED, len(stage_starts(self.spec))) + 1):
            config = replace(self.config, stage_layers=balancer.cut(stages))
            yield replace(self, config=config, only_stage=None)._as_remedy(f"--pipeline-parallel-size {stages}")

    def _attempt(self, size: int, **changes: Any) -> Remedy:
        flags = changes | ({} if size == self.size else {"tensor_parallel_size": size})
        words = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())
        return replace(self, size=size, config=replace(self.config, **changes))._as_remedy(words)

    def _as_remedy(self, flags: str) -> Remedy:
        return Remedy(flags, self.context, self.world_size)

    def _most_held(self, by_rank: list[int]) -> int:
        """Return the load on the fullest GPU or host."""
        return sum(by_rank) * self.groups_on_host if self.groups_on_host else max(by_rank)

    def _room_bytes(self, rank: RankBytes) -> int:
        total = self.memory_bytes
        if self.config.device == "cuda":
            used = rank.weights + rank.working
            return gpu_room_bytes(self.config, self.world_size, used=used, free=total - used, total=total)
        held = self._most_held([each.weights + each.working for each in self.ranks])
        return host_room_bytes(total - held, self.world_size * self.groups_on_host if self.groups_on_host else 1)


def show_bytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
