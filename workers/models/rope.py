"""Rotary position embeddings: from a config to frequencies, and from frequencies to tables."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from workers.errors import ModelError
from workers.models.config import Config
from workers.models.spec import ModelSpec

Frequencies = NDArray[np.float32]


def _llama3(frequencies: Frequencies, rope: Config) -> Frequencies:
    """Slow the long waves by `factor`, keep the short ones, and blend those between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise ModelError(f"config.json: high_freq_factor {high:g} is below low_freq_factor {low:g}")
    turns = rope.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(np.float32)
    return np.asarray(frequencies * (kept + (1 - kept) / rope.number("factor")), np.float32)


_SCALINGS: dict[str, Callable[[Frequencies, Config], Frequencies]] = {
    "default": lambda frequencies, _: frequencies,
    "llama3": _llama3,
}


def read_frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    """Read RoPE in any of the spellings that transformers has saved."""
    nested = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ModelError(f"config.json: the RoPE settings must be an object, not {nested!r}")
    if head_size % 2:
        raise ModelError(f"config.json: RoPE needs an even head size, not {head_size}")
    rope = Config({**config.values, "rope_type": nested.get("type"), **Config(nested).values})
    rope.require("partial_rotary_factor", 1)
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    periods = (rope.number("rope_theta", 10_000) ** exponents.astype(np.float64)).astype(np.float32)
    scale = rope.choice("rope_type", _SCALINGS, "default")
    return tuple(scale(np.reciprocal(periods), rope).tolist())


def rotation_tables(spec: ModelSpec, max_model_len: int) -> tuple[list[NDArray[np.float32]], list[int]]:
    """Return the model's one or two tables, and the index of each layer's. With learned positions it is 0 wide.

    A table `width` wide rotates a head's value `i` with its value `i + width / 2`, and none from `width` on.
    """
    frequencies = spec.rope_frequencies or ()
    if spec.long_rope and max_model_len > spec.long_rope.short_context:
        frequencies = spec.long_rope.frequencies
    tables = [rotation_table(frequencies, max_model_len, spec.rope_scale)]
    if spec.window_rope_frequencies is not None:
        tables.append(rotation_table(spec.window_rope_frequencies, max_model_len))
    return tables, [0 if spec.window(layer) is None else len(tables) - 1 for layer in range(spec.num_layers)]


def rotation_table(frequencies: Sequence[float], length: int, scale: float = 1.0) -> NDArray[np.float32]:
    """Return [length, 2 x frequencies]: each position's cosines, then its sines.

    The angle is rounded to float32 first, as it was when the model was trained.
    """
    angles = np.outer(np.arange(length, dtype=np.float32), np.array(frequencies, np.float32)).astype(np.float64)
    return (scale * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)
