"""A rank's `Choices`: its card's, less what its model, its settings or a failed check rules out."""

from dataclasses import replace

from lockstep.workers.backends.cuda.kernels.tiling import Chip
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.experts import EXPERT_ROLES
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.planning.precision import compute_dtype_name
from lockstep.workers.protocol.tuning import FLASH_ATTENTION, FP8_PRODUCTS, GROUPED_PRODUCTS, Choices, choices_for
from lockstep.workers.specs.sharding import ModelSlices

_LARGEST_FLASH_HEAD = 256
_MOST_GROUPS = 1023


def choose(context: RankContext, chip: Chip) -> Choices:
    config = context.config
    choices = choices_for(config.tuning, chip.name, chip.capability)
    possible = possible_fast_paths(context, chip) & config.kernels
    return replace(
        choices,
        flash_from_rows=choices.flash_from_rows if FLASH_ATTENTION in possible else None,
        fp8_products=choices.fp8_products and FP8_PRODUCTS in possible,
        grouped_from_rows=choices.grouped_from_rows if GROUPED_PRODUCTS in possible else None,
    )


def fast_paths_of(choices: Choices) -> list[str]:
    chosen = {
        FLASH_ATTENTION: choices.flash_from_rows,
        FP8_PRODUCTS: choices.fp8_products,
        GROUPED_PRODUCTS: choices.grouped_from_rows,
    }
    return [name for name, value in chosen.items() if value]


def possible_fast_paths(context: RankContext, chip: Chip) -> set[str]:
    """None of PyTorch's kernels promises a row the same bits in every batch."""
    spec, config, dtype = context.spec, context.config, compute_dtype_name(context.spec, context.config)
    if dtype == "float32":
        return set()
    kinds = weight_kinds(context)
    group_counts = [len(each.routing_on(context.shard).held) for each in spec.experts]
    # Anywhere else PyTorch reads the groups' sizes on the host, which a graph cannot do.
    groups_on_device = config.device == "cpu" or (dtype == "bfloat16" and chip.capability // 10 in (9, 10))
    groupable = (True, None) in kinds and max(group_counts) <= _MOST_GROUPS
    possible = {
        FLASH_ATTENTION: "attend" in config.kernels and not config.deterministic and _suits_flash(context),
        FP8_PRODUCTS: chip.capability >= 89 and any(kind == "fp8" for _, kind in kinds),
        GROUPED_PRODUCTS: "mix_experts" in config.kernels
        and not config.deterministic
        and groupable
        and groups_on_device,
    }
    return {name for name, holds in possible.items() if holds}


def weight_kinds(context: RankContext) -> set[tuple[bool, str | None]]:
    """For the rank's matrices: whether they are experts, and how they are quantized, if they are."""
    schemes = (
        (role in EXPERT_ROLES, scheme_for(context.spec, context.config.quantization, role, part, layer))
        for role, layer, part in ModelSlices(context.spec, context.shard)
        if part.inputs
    )
    return {(of_experts, None if scheme is None else scheme.kind) for of_experts, scheme in schemes}


def _suits_flash(context: RankContext) -> bool:
    """It gives every KV head the same number of query heads, and has no soft cap and no sinks."""

    def suits(attention: Attention) -> bool:
        heads = attention.heads(context.shard)
        even = heads.kv == 1 or (heads.skipped == 0 and heads.queries == heads.kv * heads.group)
        plain = attention.score_cap is None and not attention.sinks
        return even and plain and heads.size % 8 == 0 and heads.size <= _LARGEST_FLASH_HEAD

    return bool(context.spec.attention) and all(map(suits, context.spec.attention))
