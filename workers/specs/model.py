"""A model's shape and maths, free of any checkpoint's names: a list of layers between an embedding and a head."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.layers.rope import Rope
from lockstep.workers.layers.slices import Shard
from lockstep.workers.layers.sublayer import MINIATURE_SIZE
from lockstep.workers.protocol.cache_layout import CacheLayout, lay_out_cache
from lockstep.workers.quantization.scheme import Declared


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...] = field(repr=False)
    final_norm: NormSpec
    tied_embeddings: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    dtype: str = "float32"
    """What `config.json` says that the weights are stored as."""
    overflows_float16: bool = False
    """Whether activations are known to pass float16's largest value."""
    needs_float32: bool = False
    """Whether queries and keys are known to be so large that 16 bits change the model's answers."""
    quantization: Declared | None = field(default=None, repr=False)
    """How the checkpoint's matrices are stored, if not as floats."""

    def with_layers(self, chosen: Callable[[int], bool] = lambda _: True, /, **changes: Any) -> "ModelSpec":
        layers = (replace(layer, **changes) if chosen(index) else layer for index, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def miniature(self, shard: Shard) -> "ModelSpec":
        """Return a small model, with one layer of each kind. See `Sublayer.miniature`."""
        layers = tuple(layer.miniature(shard) for layer in self.distinct_layers)
        return replace(self, layers=layers, hidden_size=MINIATURE_SIZE, vocab_size=MINIATURE_SIZE)

    @cached_property
    def distinct_layers(self) -> dict[LayerSpec, int]:
        """Each kind of layer, with the index of the last one that is like it."""
        return {layer: index for index, layer in enumerate(self.layers)}

    @cached_property
    def cache(self) -> CacheLayout:
        return lay_out_cache(tuple(layer.mixer.cache_kind for layer in self.layers))

    @cached_property
    def attention(self) -> list[Attention]:
        """Each kind of attention layer, once."""
        mixers = dict.fromkeys(layer.mixer for layer in self.distinct_layers)
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    @property
    def num_heads(self) -> int:
        return min(each.num_heads for each in self.attention)

    @property
    def windows(self) -> set[int]:
        return {each.window for each in self.attention if each.window}

    @property
    def ropes(self) -> set[Rope]:
        return {each.rope for each in self.attention if each.rope}

    @property
    def has_key_bias(self) -> bool:
        return any(each.has_key_bias for each in self.attention)

    def rope_switch(self, max_model_len: int) -> int | None:
        """Return the longest sequence that takes longrope's short factors, if a longer one can be served."""
        switch = next((rope.long.short_context for rope in self.ropes if rope.long), max_model_len)
        return switch if switch < max_model_len else None
