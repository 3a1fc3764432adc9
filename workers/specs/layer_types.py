"""Reading what differs from layer to layer: which have a sliding window, and which have experts."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.rope import Rope
from lockstep.workers.ops.experts import Routing
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.model import ModelSpec

_SLIDES = {"full_attention": False, "sliding_attention": True}

LayerTest = Callable[[int], bool]


def with_windows(
    spec: ModelSpec, config: Config, slides: LayerTest = lambda _: True, rope: Rope | None = None
) -> ModelSpec:
    """Give `sliding_window`, and any `rope`, to the layers that `layer_types` marks or else that `slides` chooses."""
    if "layer_types" in config.values:
        sliding = [item.choice("layer_types", _SLIDES) for item in config.each("layer_types", len(spec.layers))]
    else:
        sliding = ["sliding_window" in config.values and slides(layer) for layer in range(len(spec.layers))]
    if not any(sliding):
        return spec
    if rope and rope.long:
        raise ModelError("config.json: rope_type 'longrope' is not supported for layers that have a window")
    size, full = config.size("sliding_window"), spec.attention[0]
    # A window that the context cannot fill changes nothing.
    windowed = replace(full, window=size if size < spec.max_positions else None, rope=rope or full.rope)
    return spec.with_layers(sliding.__getitem__, mixer=windowed)


def with_experts(
    spec: ModelSpec, config: Config, inner_size: int, *, renormalized: bool, has_experts: LayerTest = lambda _: True
) -> ModelSpec:
    """transformers takes either name for the number of experts, and saves the second."""
    count = config.size("num_local_experts" if "num_local_experts" in config.values else "num_experts")
    chosen = config.size("num_experts_per_tok")
    if chosen > count:
        raise ModelError(f"config.json: num_experts_per_tok is {chosen}, but there are only {count} experts")
    experts = Experts(Routing(count, chosen, renormalized), inner_size, config.activation("hidden_act", "silu"))
    return spec.with_layers(has_experts, feed_forward=experts)
