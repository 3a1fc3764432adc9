"""A model's shape and maths, free of any checkpoint's names."""

from dataclasses import dataclass, field
from typing import Literal

from workers.cache_layout import CacheLayout, lay_out_cache

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_size: int
    max_positions: int
    norm: Literal["rms", "layer"]
    norm_eps: float
    activation: Activation
    gated_mlp: bool
    tied_embeddings: bool
    biased: frozenset[str]
    """The roles (see `workers.sharding`) that have a bias."""
    rope_frequencies: tuple[float, ...] | None = field(repr=False)
    """Radians a position for each pair of a head's values; None if positions are learned."""
    dtype: str = "float32"
    """What `config.json` says that the weights are stored as."""
    windows: tuple[int | None, ...] = field(default=(), repr=False)
    """How many tokens each layer sees, its own included; None for all. Empty if no layer has a window."""

    @property
    def heads_per_kv_head(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def cache(self) -> CacheLayout:
        return lay_out_cache(self.windows or (None,) * self.num_layers)
