"""Reading what differs from layer to layer: which have a sliding window, and which have experts."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from lockstep.workers.errors import ModelError
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.model import Mixture, ModelSpec

_SLIDES = {"full_attention": False, "sliding_attention": True}


def with_windows(spec: ModelSpec, config: Config, slides: Callable[[int], bool] = lambda _: True) -> ModelSpec:
    """Give `sliding_window` to the layers that `layer_types` marks or, without that, to those that `slides` picks."""
    if "layer_types" in config.values:
        sliding = [item.choice("layer_types", _SLIDES) for item in config.each("layer_types", spec.num_layers)]
    else:
        sliding = ["sliding_window" in config.values and slides(layer) for layer in range(spec.num_layers)]
    if not any(sliding):
        return spec
    window = config.size("sliding_window")
    # A window that the context cannot fill changes nothing, unless it also marks the layers of a second RoPE.
    if window >= spec.max_positions and spec.window_rope_frequencies is None:
        return spec
    return replace(spec, windows=tuple(window if it_slides else None for it_slides in sliding))


def read_mixture(config: Config, mlp_size: int, layers: Iterable[int], *, renormalized: bool) -> Mixture | None:
    """transformers takes either name for the number of experts, and saves the second."""
    experts = config.size("num_local_experts" if "num_local_experts" in config.values else "num_experts")
    chosen = config.size("num_experts_per_tok")
    if chosen > experts:
        raise ModelError(f"config.json: num_experts_per_tok is {chosen}, but there are only {experts} experts")
    layers = tuple(layers)
    return Mixture(experts, chosen, mlp_size, renormalized, layers) if layers else None
