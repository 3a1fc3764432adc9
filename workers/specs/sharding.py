"""Which part of each weight every rank holds. The loader, the layers and the memory sums all read this.

A weight is known by its role, such as `query` or `down`, and is a matrix [outputs, inputs] or a vector.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lockstep.workers.errors import ModelError
from lockstep.workers.specs.model import ModelSpec

QKV = ("query", "key", "value")
NORMS = frozenset({"attention_norm", "mlp_norm", "final_norm"})
"""Those that every family has."""
_ONCE_A_MODEL = frozenset({"embedding", "positions", "final_norm", "head"})
_DENSE_MLP = frozenset({"gate", "up", "down"})
EXPERT_ROLES = frozenset({"expert_gate", "expert_up", "expert_down"})


@dataclass(frozen=True)
class Shard:
    """One rank's share of each dimension that is split."""

    rank: int
    heads: range
    kv_heads: range
    """Those that `heads` attend with. Two ranks that need the same one each keep a copy."""
    kv_head_of: tuple[int, ...]
    """For each of `heads`, the index within `kv_heads` of its KV head."""
    mlp: range
    vocab: range
    positions: range
    expert_mlp: range = range(0)
    """Every rank holds this run of every expert, so the load is even whichever experts are chosen."""


@dataclass(frozen=True)
class Slice:
    """One rank's part of one role's weight."""

    shape: tuple[int, ...]
    """Of the whole weight."""
    ranges: tuple[range, ...]
    has_bias: bool
    """Whether this rank holds the bias of its outputs. Outputs that ranks add up get it on rank 0 alone."""

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges)) + self.has_bias * len(self.ranges[0])


def most_ranks(spec: ModelSpec) -> int:
    return min(spec.num_heads, spec.mlp_size, spec.vocab_size, (spec.mixture or spec).mlp_size)


def plan_shards(spec: ModelSpec, world_size: int) -> list[Shard]:
    """Split a model over any number of ranks, up to one for each query head."""
    limit = most_ranks(spec)
    if not 1 <= world_size <= limit:
        raise ModelError(
            f"--tensor-parallel-size is {world_size}, but this model has {spec.num_heads} query heads "
            f"to share out: use 1 to {limit}"
        )
    mlp = _split_aligned(spec.mlp_size, world_size)
    vocab = _split_aligned(spec.vocab_size, world_size)
    positions = _split(spec.max_positions, world_size)
    experts = _split_aligned(spec.mixture.mlp_size if spec.mixture else 0, world_size)
    shards = []
    for rank, heads in enumerate(_split(spec.num_heads, world_size)):
        needed = [head // spec.heads_per_kv_head for head in heads]
        kv_heads = range(needed[0], needed[-1] + 1)
        kv_head_of = tuple(kv_head - kv_heads.start for kv_head in needed)
        shards.append(Shard(rank, heads, kv_heads, kv_head_of, mlp[rank], vocab[rank], positions[rank], experts[rank]))
    return shards


def slice_weights(spec: ModelSpec, shard: Shard) -> dict[str, Slice]:
    """Return the rank's slice of each role that the model has."""
    hidden = _whole(spec.hidden_size)
    heads = (spec.num_heads * spec.head_size, _scale(shard.heads, spec.head_size))
    kv_heads = (spec.num_kv_heads * spec.head_size, _scale(shard.kv_heads, spec.head_size))
    mlp = (spec.mlp_size, shard.mlp)
    vocab = (spec.vocab_size, shard.vocab)
    axes = {
        "embedding": [vocab, hidden],
        "attention_norm": [hidden],
        "query": [heads, hidden],
        "key": [kv_heads, hidden],
        "value": [kv_heads, hidden],
        "attention_out": [hidden, heads],
        "mlp_norm": [hidden],
        "final_norm": [hidden],
    }
    if len(spec.expert_layers) < spec.num_layers:
        axes |= {role: [mlp, hidden] for role in (["gate", "up"] if spec.gated_mlp else ["up"])}
        axes["down"] = [hidden, mlp]
    if spec.mixture:
        expert = (spec.mixture.mlp_size, shard.expert_mlp)
        axes["router"] = [_whole(spec.mixture.num_experts), hidden]
        axes |= {"expert_gate": [expert, hidden], "expert_up": [expert, hidden], "expert_down": [hidden, expert]}
    if spec.head_norms:
        axes["query_norm"] = axes["key_norm"] = [_whole(spec.head_size)]
    if spec.output_norms:
        axes["attention_out_norm"] = axes["mlp_out_norm"] = [hidden]
    if spec.rope_frequencies is None:
        axes["positions"] = [(spec.max_positions, shard.positions), hidden]
    if not spec.tied_embeddings:
        axes["head"] = [vocab, hidden]
    biased = spec.biased if shard.rank == 0 else spec.biased - {"attention_out", "down"}
    return {
        role: Slice(tuple(size for size, _ in sides), tuple(part for _, part in sides), role in biased)
        for role, sides in axes.items()
    }


def layers_with(spec: ModelSpec, role: str) -> Sequence[int]:
    """Return the layers that have a weight in `role`. One that the model has once counts as layer 0's."""
    if role == "router" or role in EXPERT_ROLES:
        return spec.expert_layers
    if role in _DENSE_MLP:
        return [layer for layer in range(spec.num_layers) if layer not in spec.expert_layers]
    return range(1 if role in _ONCE_A_MODEL else spec.num_layers)


def experts_with(spec: ModelSpec, role: str) -> range:
    """Return the experts of a layer that have a weight in `role`. One that is no expert's counts as expert 0's."""
    return range(spec.mixture.num_experts if spec.mixture and role in EXPERT_ROLES else 1)


def count_weights(spec: ModelSpec, role: str) -> int:
    return len(layers_with(spec, role)) * len(experts_with(spec, role))


def count_parameters(spec: ModelSpec, shard: Shard) -> int:
    return sum(part.size * count_weights(spec, role) for role, part in slice_weights(spec, shard).items())


def kv_values_per_token(spec: ModelSpec, shard: Shard) -> int:
    return 2 * spec.num_layers * len(shard.kv_heads) * spec.head_size


def kv_values_per_block(spec: ModelSpec, shard: Shard, block_size: int) -> int:
    """A block has room for the layers of one cache group."""
    return 2 * spec.cache.depth * len(shard.kv_heads) * spec.head_size * block_size


def _whole(size: int) -> tuple[int, range]:
    return size, range(size)


def _split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Cut `total` at multiples of `unit` into runs as even as possible, the longer ones first."""
    each, extra = divmod(-(-total // unit), parts)
    edges = [min(total, unit * (part * each + min(part, extra))) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _split_aligned(total: int, parts: int) -> list[range]:
    """Cut at the widest alignment that keeps the parts near even, as matmuls are faster on round sizes."""
    unit = next((unit for unit in (128, 64, 32, 8) if total >= 16 * unit * parts), 1)
    return _split(total, parts, unit)


def _scale(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)
