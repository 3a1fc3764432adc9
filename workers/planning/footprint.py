"""The bytes that a rank holds: its weights, a KV block, and what it works in."""

import functools
from collections import Counter

from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.planning.precision import caches_fixed_point, compute_dtype_name
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.quantization.scheme import Scheme
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import (
    Shard,
    count_parameters,
    experts_with,
    kv_values_per_block,
    layers_with,
    plan_shards,
    slice_weights,
)

_INTERPRETER_BYTES = 256 * 2**20
_GPU_LOGIT_ROWS = 256


def count_model_parameters(spec: ModelSpec) -> int:
    """Count as transformers does: a tied head once, and stored rows that no rank loads too."""
    unused_rows = sum(source.skipped_rows for source in FAMILIES[spec.family].sources.values())
    return count_parameters(spec, *plan_shards(spec, 1)) + unused_rows * spec.hidden_size


def weight_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Count a rank's weights as its back end holds them, but for padding."""
    float_bytes = _value_bytes(spec, config)
    if config.backend == "cpu" and spec.dtype in ("float16", "bfloat16"):
        float_bytes = 2  # Its kernels widen them as they read.
    total, slices = 0, slice_weights(spec, shard)
    for (role, scheme), count in _count_schemes(spec, config.quantization).items():
        part = slices[role]
        if scheme is None:
            total += count * part.size * (4 if len(part.shape) == 1 else float_bytes)
        else:
            rows = len(part.ranges[0])
            total += count * (
                scheme.packed_bytes(rows, part.ranges[1], part.shape[1]) + part.has_bias * rows * float_bytes
            )
    return total


def block_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    values = kv_values_per_block(spec, shard, config.block_size)
    if caches_fixed_point(spec, config):  # A word for each two values of a head, and one for their scale.
        return values // spec.head_size * 4 * (-(-spec.head_size // 2) + 1)
    if config.backend == "cpu":
        return values * 4
    if config.kv_cache_dtype == "fp8":  # A byte for each value of a head, and a float32 scale.
        return values // spec.head_size * (spec.head_size + 4)
    return values * _value_bytes(spec, config)


def working_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Estimate all else: the largest step, the slots and the RoPE tables. A running rank measures this instead."""
    tokens, length, sequences = config.max_num_batched_tokens, config.max_model_len, config.max_num_seqs
    widest = max(3 * len(shard.mlp), (2 * len(shard.heads) + 2 * len(shard.kv_heads)) * spec.head_size)
    if spec.mixture:
        widest = max(widest, spec.mixture.experts_per_token * (3 * len(shard.expert_mlp) + spec.hidden_size))
    rotations = 8 * length * (len(spec.rope_frequencies or ()) + len(spec.window_rope_frequencies or ()))
    if config.device == "cpu":
        return _INTERPRETER_BYTES + rotations + 4 * tokens * (4 * spec.hidden_size + widest)
    step = _value_bytes(spec, config) * tokens * (4 * spec.hidden_size + widest)
    if spec.quantization or config.quantization:  # A large step unpacks one matrix at a time.
        step += _value_bytes(spec, config) * 2 * len(shard.expert_mlp or shard.mlp) * spec.hidden_size
    logits = 12 * min(tokens, _GPU_LOGIT_ROWS) * spec.vocab_size
    table_entries = sequences * len(spec.cache.windows) * blocks_for(length, config.block_size)
    return step + logits + rotations + 4 * sequences * length + 4 * table_entries


def _value_bytes(spec: ModelSpec, config: WorkerConfig) -> int:
    name = config.dtype if config.backend == "cpu" else compute_dtype_name(spec, config)
    return 4 if name == "float32" else 2


@functools.lru_cache(maxsize=8)
def _count_schemes(spec: ModelSpec, flag: str | None) -> Counter[tuple[str, Scheme | None]]:
    """Count the weights in each role and scheme. A layer's first expert stands for all of them."""
    counts: Counter[tuple[str, Scheme | None]] = Counter()
    for role in slice_weights(spec, *plan_shards(spec, 1)):
        for layer in layers_with(spec, role):
            counts[role, scheme_for(spec, flag, role, layer)] += len(experts_with(spec, role))
    return counts
