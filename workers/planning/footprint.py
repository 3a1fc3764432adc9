"""The bytes that a rank holds: its weights, a KV block, and what it works in."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from lockstep.workers.decoder.trace import adaptable_matrices
from lockstep.workers.layers.adapted_parts import lora_shape
from lockstep.workers.layers.experts import EXPERT_ROLES, Experts
from lockstep.workers.layers.recurrent import Recurrent
from lockstep.workers.layers.slices import Shard, Slice
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.ops.attention import KvPages
from lockstep.workers.planning.precision import cache_format, compute_dtype_name
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.quantization.scheme import Scheme
from lockstep.workers.specs import vision
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices

INTERPRETER_BYTES = 256 * 2**20
_GPU_LOGIT_ROWS = 256
_MULTIPROCESSORS = 132
_LOOKED_UP = ("embedding", "positions", "token_types")
"""A token reads one row of each."""


def count_model_parameters(spec: ModelSpec) -> int:
    """Count as transformers does: a tied head once, and stored rows that no rank loads too."""
    unused_rows = sum(source.skipped_rows for source in FAMILIES[spec.family].sources.values())
    counted = (part.size * part.experts for _, _, part in ModelSlices(spec, Shard()) if part.is_counted)
    return sum(counted) + unused_rows * spec.hidden_size


def weight_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Count a rank's weights as its back end holds them, but for padding."""
    total = adapter_bytes(spec, shard, config) + (4 * spec.pooling.dense_parameters if spec.pooling else 0)
    return total + sum(size for _, _, size in _bytes_by_role(spec, shard, config))


def read_bytes(spec: ModelSpec, config: WorkerConfig) -> int:
    """Count the weights that one token of text reads, on all ranks together: no tower, and only the chosen experts."""
    spec, total = replace(spec, vision=None), 0
    is_head = spec.tied_embeddings and spec.is_last_stage and not spec.pooling
    for role, layer, size in _bytes_by_role(spec, Shard(), config):
        block = spec.layers[layer].feed_forward
        if role in EXPERT_ROLES and isinstance(block, Experts):
            total += size * block.routing.experts_per_token // block.routing.num_experts
        elif role not in _LOOKED_UP or (role == "embedding" and is_head):
            total += size
    return total


def _bytes_by_role(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> Iterator[tuple[str, int, int]]:
    """Yield a role, a layer, and the bytes of all the weights that are like that one."""
    float_bytes, kernels = value_bytes(spec, config), config.kernels
    if config.backend == "cpu" and not {"linear", "mix_experts"} <= kernels:
        float_bytes = 4  # A definition reads float32.
    elif config.backend == "cpu" and spec.dtype in ("float16", "bfloat16"):
        float_bytes = 2  # Its kernels widen them as they read.
    if ("embed" in kernels) != ("linear" in kernels):  # They cannot share a matrix.
        spec = replace(spec, tied_embeddings=False)
    slices = ModelSlices(spec, shard)
    for (role, layer, scheme), layers in _count_schemes(spec, config.quantization).items():
        if (part := slices[layer].get(role)) is None:  # A rank may hold no expert.
            continue
        if role.startswith(vision.PREFIX) and config.backend == "cpu":
            size = part.size * 4  # PyTorch runs the tower.
        elif scheme is None:
            size = part.size * (4 if len(part.shape) == 1 else float_bytes)
        else:
            rows = len(part.ranges[0])
            size = scheme.packed_bytes(rows, part.ranges[1], part.shape[1]) + part.has_bias * rows * float_bytes
        yield role, layer, layers * part.experts * size


def adapter_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Count the slots for adapters, which are a part of `weight_bytes`."""
    if not config.enable_lora:
        return 0
    slices, sizes = ModelSlices(spec, shard), (config.max_loras, config.max_lora_rank)
    values = sum(lora_shape(slices[layer], roles, *sizes).size for layer, roles in adaptable_matrices(spec))
    return values * (4 if config.backend == "cpu" and "add_lora" not in config.kernels else value_bytes(spec, config))


def block_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Each kind of page has its own memory. But the kernels keep all keys and values in that of the largest heads."""
    stored, kinds = cache_format(spec, config), {mixer.pages(shard) for mixer in set(spec.held_mixers)}
    total = sum(pages.block_bytes(stored) for pages in kinds)
    heads = sorted((pages for pages in kinds if isinstance(pages, KvPages)), key=lambda each: each.page_bytes(stored))
    for pages in heads[:-1] if "attend" in config.kernels else ():
        own_scales = 2 * 4 * pages.heads.kv * stored.block_size * stored.depth * (stored.encoding == "fp8")
        total -= pages.block_bytes(stored) - own_scales
    return max(1, total)  # A stage may have no cache at all.


def working_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Estimate all else: the largest step, the slots and the RoPE tables. A running rank measures this instead."""
    tokens, length, sequences = config.max_num_batched_tokens, config.max_model_len, config.max_num_seqs
    sublayers = [each for layer in spec.distinct_layers for each in layer.sublayers]
    widest = max(each.working_width(spec.hidden_size, shard) for each in sublayers)
    widest += 8 * config.max_loras * config.max_lora_rank * config.enable_lora
    fixed = 8 * length * sum(len(rope.frequencies) for rope in spec.ropes) + _fewest_state_bytes(spec, shard, config)
    fixed += spec.vision.working_bytes(length) if spec.vision and spec.holds_tower else 0
    if config.device == "cpu":
        return INTERPRETER_BYTES + fixed + 4 * tokens * (4 * spec.hidden_size + widest)
    step = value_bytes(spec, config) * tokens * (4 * spec.hidden_size + widest)
    if spec.quantization or config.quantization:  # A large step unpacks a matrix at a time, or a gate with its up.
        largest = max(part.size for each in sublayers for part in each.slices(spec.hidden_size, shard).values())
        step += value_bytes(spec, config) * 2 * largest
    logits = 4 * tokens * spec.hidden_size if spec.pooling else 12 * min(tokens, _GPU_LOGIT_ROWS) * spec.vocab_size
    table_entries = sequences * spec.cache.tables * blocks_for(length, config.block_size)
    if spec.top_k:  # The indexer scores a context on each multiprocessor, in graphs and outside them.
        fixed += 2 * _MULTIPROCESSORS * 4 * length
    return step + logits + fixed + 4 * sequences * length + 4 * table_entries


def _fewest_state_bytes(spec: ModelSpec, shard: Shard, config: WorkerConfig) -> int:
    """Count the recurrent state that a rank holds even if it has no blocks."""
    stored = cache_format(spec, config)
    mixers = [mixer for mixer in spec.held_mixers if isinstance(mixer, Recurrent)]
    return sum(stored.state_pages(1) * mixer.pages(shard).page_bytes(stored) for mixer in mixers)


def value_bytes(spec: ModelSpec, config: WorkerConfig) -> int:
    name = config.dtype if config.backend == "cpu" else compute_dtype_name(spec, config)
    return 4 if name == "float32" else 2


@functools.lru_cache(maxsize=8)
def _count_schemes(spec: ModelSpec, flag: str | None) -> Counter[tuple[str, int, Scheme | None]]:
    """Count the layers by role, scheme, and the first layer whose slice is alike. Expert 0 stands for all."""
    counts: Counter[tuple[str, int, Scheme | None]] = Counter()
    first_layers: dict[tuple[str, Slice], int] = {}
    for role, layer, part in ModelSlices(spec, Shard()):
        first = first_layers.setdefault((role, part), layer)
        counts[role, first, scheme_for(spec, flag, role, part, layer)] += 1
    return counts
