"""A model's shape and maths, free of any checkpoint's names."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from lockstep.workers.protocol.cache_kinds import PagedKv
from lockstep.workers.protocol.cache_layout import CacheLayout, lay_out_cache
from lockstep.workers.quantization.scheme import Declared

Activation = Literal["silu", "gelu_tanh", "gelu", "relu"]


@dataclass(frozen=True)
class Mixture:
    """Gated MLPs, of which a router picks a few for each token."""

    num_experts: int
    experts_per_token: int
    mlp_size: int
    """Of one expert."""
    renormalized: bool
    """Whether the shares of the chosen experts are scaled to add up to one."""
    layers: tuple[int, ...] = field(repr=False)
    """Those that have experts in place of the one MLP."""


@dataclass(frozen=True)
class LongRope:
    """The frequencies that replace the usual ones, at every position, in a sequence longer than `short_context`."""

    short_context: int
    frequencies: tuple[float, ...] = field(repr=False)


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
    """The roles (see `workers.specs.sharding`) that have a bias."""
    rope_frequencies: tuple[float, ...] | None = field(repr=False)
    """Radians a position for each pair that rotates; None if positions are learned. See `rope.rotation_tables`."""
    dtype: str = "float32"
    """What `config.json` says that the weights are stored as."""
    windows: tuple[int | None, ...] = field(default=(), repr=False)
    """How many tokens each layer sees, its own included; None for all. Empty if no layer has a window."""
    rope_scale: float = 1.0
    """Multiplies the cosines and sines of `rope_frequencies`."""
    long_rope: LongRope | None = None
    window_rope_frequencies: tuple[float, ...] | None = field(default=None, repr=False)
    """For the layers that have a window, if theirs differ."""
    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    """Added to every norm's stored weight."""
    head_norms: bool = False
    """Whether each query head and key head is RMS-normed before it is rotated."""
    output_norms: bool = False
    """Whether the outputs of attention and of the MLP are normed before they join the residual stream."""
    parallel_residual: bool = False
    """Whether the MLP reads the layer's input, beside attention, rather than after it."""
    score_divisor: float | None = None
    """Attention scores are divided by its square root; None for the head size."""
    score_cap: float | None = None
    """Scaled attention scores become `cap * tanh(score / cap)`."""
    logit_cap: float | None = None
    mixture: Mixture | None = None
    overflows_float16: bool = False
    """Whether activations are known to pass float16's largest value."""
    needs_float32: bool = False
    """Whether queries and keys are known to be so large that 16 bits change the model's answers."""
    quantization: Declared | None = field(default=None, repr=False)
    """How the checkpoint's matrices are stored, if not as floats."""

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.score_divisor or self.head_size)

    @property
    def has_key_bias(self) -> bool:
        """Whether a bias reaches the cached keys through RoPE alone. See `workers.specs.key_bias`."""
        return "key" in self.biased and bool(self.rope_frequencies) and not self.head_norms and self.score_cap is None

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return self.mixture.layers if self.mixture else ()

    def miniature(self) -> "ModelSpec":
        """Return a model of one small layer that takes the same kernels."""
        mixture = self.mixture and replace(self.mixture, mlp_size=64, layers=(0,))
        windows = self.windows[:1]
        return replace(self, num_layers=1, vocab_size=64, hidden_size=64, mlp_size=64, windows=windows, mixture=mixture)

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    @property
    def heads_per_kv_head(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def cache(self) -> CacheLayout:
        return lay_out_cache(tuple(map(PagedKv, self.windows or (None,) * self.num_layers)))
