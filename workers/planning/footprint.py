"""The bytes that a rank holds: its weights, a KV block, and what it works in."""

import functools
from collections import Counter
from dataclasses import replace

from lockstep.workers.layers.slices import Shard, Slice
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.planning.precision import cache_format, compute_dtype_name
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.quantization.scheme import Scheme
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices

_INTERPRETER_BYTES = 256 * 2**20
_GPU_LOGIT_ROWS = 256


def count_model_parameters(spec: ModelSpec) -> int:
    """Count as transformers does: a tied head once, and stored rows that no rank loads too."""
    unused_rows = sum(source.skipped_rows for source in FAMILIES[spec.family].sources.values())
    return ModelSlices(spec, Shard()).parameters + unused_rows * spec.hidden_size


def weight_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Count a rank's weights as its back end holds them, but for padding."""
    float_bytes, kernels = _value_bytes(spec, config), config.kernels
    if config.backend == "cpu" and not {"linear", "mix_experts"} <= kernels:
        float_bytes = 4  # A definition reads float32.
    elif config.backend == "cpu" and spec.dtype in ("float16", "bfloat16"):
        float_bytes = 2  # Its kernels widen them as they read.
    if ("embed" in kernels) != ("linear" in kernels):  # They cannot share a matrix.
        spec = replace(spec, tied_embeddings=False)
    total, slices = 0, ModelSlices(spec, shard)
    for (role, layer, scheme), count in _count_schemes(spec, config.quantization).items():
        part = slices[layer][role]
        if scheme is None:
            total += count * part.size * (4 if len(part.shape) == 1 else float_bytes)
        else:
            rows = len(part.ranges[0])
            total += count * (
                scheme.packed_bytes(rows, part.ranges[1], part.shape[1]) + part.has_bias * rows * float_bytes
            )
    return total


def block_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Each kind of page has its own memory, in which a block has room for the layers of one cache group."""
    stored, pages = cache_format(spec, config), {layer.mixer.pages(shard) for layer in spec.distinct_layers}
    return stored.depth * sum(each.page_bytes(stored) for each in pages)


def working_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Estimate all else: the largest step, the slots and the RoPE tables. A running rank measures this instead."""
    tokens, length, sequences = config.max_num_batched_tokens, config.max_model_len, config.max_num_seqs
    sublayers = [each for layer in spec.distinct_layers for each in layer.sublayers]
    widest = max(each.working_width(spec.hidden_size, shard) for each in sublayers)
    rotations = 8 * length * sum(len(rope.frequencies) for rope in spec.ropes)
    if config.device == "cpu":
        return _INTERPRETER_BYTES + rotations + 4 * tokens * (4 * spec.hidden_size + widest)
    step = _value_bytes(spec, config) * tokens * (4 * spec.hidden_size + widest)
    if spec.quantization or config.quantization:  # A large step unpacks a matrix at a time, or a gate with its up.
        largest = max(part.size for each in sublayers for part in each.slices(spec.hidden_size, shard).values())
        step += _value_bytes(spec, config) * 2 * largest
    logits = 12 * min(tokens, _GPU_LOGIT_ROWS) * spec.vocab_size
    table_entries = sequences * len(spec.cache.kinds) * blocks_for(length, config.block_size)
    return step + logits + rotations + 4 * sequences * length + 4 * table_entries


def _value_bytes(spec: ModelSpec, config: WorkerConfig) -> int:
    name = config.dtype if config.backend == "cpu" else compute_dtype_name(spec, config)
    return 4 if name == "float32" else 2


@functools.lru_cache(maxsize=8)
def _count_schemes(spec: ModelSpec, flag: str | None) -> Counter[tuple[str, int, Scheme | None]]:
    """Count the weights by role, scheme, and the first layer whose slice is alike. Expert 0 stands for all."""
    counts: Counter[tuple[str, int, Scheme | None]] = Counter()
    first_layers: dict[tuple[str, Slice], int] = {}
    for role, layer, part in ModelSlices(spec, Shard()):
        first = first_layers.setdefault((role, part), layer)
        counts[role, first, scheme_for(spec, flag, role, part, layer)] += part.experts
    return counts
