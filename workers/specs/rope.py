"""Rotary position embeddings: from a config to frequencies, and from frequencies to tables."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.errors import ModelError
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.model import LongRope, ModelSpec

Frequencies = NDArray[np.float32]

_ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float = 1.0
    long: LongRope | None = None
    context: int = 0
    """The positions that the scaling says it reaches, if it says."""


def _floats(frequencies: NDArray[Any]) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _blend(frequencies: Frequencies, kept: NDArray[np.floating], factor: float) -> tuple[float, ...]:
    """Leave each wave alone to the degree that it is `kept`, and otherwise slow it by `factor`."""
    return _floats(frequencies * (kept + (1 - kept) / factor))


def _stretch(rope: Config) -> float:
    return rope.number("factor", rope.size("max_position_embeddings") / rope.size(_ORIGINAL))


def _llama3(frequencies: Frequencies, rope: Config) -> Rope:
    """Slow the long waves, keep the short ones, and blend those between by their length."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise ModelError(f"config.json: high_freq_factor {high:g} is below low_freq_factor {low:g}")
    turns = rope.number(_ORIGINAL) * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(np.float32)
    return Rope(_blend(frequencies, kept, rope.number("factor")))


def _yarn(frequencies: Frequencies, rope: Config) -> Rope:
    """As `_llama3`, but blend by the pair's index, and sharpen attention to make up for the stretch."""
    pairs, original, factor, theta = len(frequencies), rope.size(_ORIGINAL), _stretch(rope), rope.number("rope_theta")
    if theta <= 1:
        raise ModelError(f"config.json: YaRN needs a rope_theta above 1, not {theta:g}")
    first, last = (
        pairs * math.log(original / (2 * math.pi * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    gain = 0.1 * math.log(max(factor, 1))
    scale = 1 + gain
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        scale = (1 + gain * rope.number("mscale")) / (1 + gain * rope.number("mscale_all_dim"))
    return Rope(_blend(frequencies, kept, factor), rope.number("attention_factor", scale), None, int(original * factor))


def _longrope(frequencies: Frequencies, rope: Config) -> Rope:
    """Slow each wave by its own factor, from one list for short contexts and another for long ones."""
    short, long = (
        _floats(frequencies / np.asarray([item.number(key) for item in rope.each(key, len(frequencies))], np.float32))
        for key in ("short_factor", "long_factor")
    )
    original = rope.size(_ORIGINAL)
    scale = math.sqrt(1 + math.log(max(_stretch(rope), 1), max(original, 2)))
    return Rope(short, rope.number("attention_factor", scale), LongRope(original, long))


_SCALINGS: dict[str, Callable[[Frequencies, Config], Rope]] = {
    "default": lambda frequencies, _: Rope(_floats(frequencies)),
    "linear": lambda frequencies, rope: Rope(_floats(frequencies / rope.number("factor"))),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_settings(config: Config) -> Config:
    """Return the nested settings, under whichever name they were saved."""
    nested = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ModelError(f"config.json: the RoPE settings must be an object, not {nested!r}")
    return Config({"rope_type": nested.get("type"), **Config(nested).values})


def read_rope(config: Config, head_size: int, *, partial: bool = False) -> Rope:
    """Read RoPE in any of the spellings that transformers has saved. `partial` is whether the family allows that."""
    nested = rope_settings(config).values
    if layered := [key for key, value in nested.items() if isinstance(value, dict)]:
        raise ModelError(f"config.json: RoPE settings for {layered[0]} alone are not supported in this family")
    defaults = {"rope_theta": 10_000, _ORIGINAL: config.values.get("max_position_embeddings")}
    if _ORIGINAL in config.values:
        nested.pop(_ORIGINAL, None)  # In transformers, this alone of the outer settings outranks the nested one.
    rope = Config(defaults | config.values | nested)
    if not partial:
        rope.require("partial_rotary_factor", 1)
    share = rope.number("partial_rotary_factor", 1)
    width = int(head_size * share)
    if share == 1 and width % 2:
        raise ModelError(f"config.json: RoPE needs an even head size, not {head_size}")
    if not 0 < width + width % 2 <= head_size:  # As in transformers, an odd width takes one more value along.
        raise ModelError(
            f"config.json: partial_rotary_factor {share:g} rotates {width} of a head's {head_size} values, "
            f"but that must be from 1 to {head_size}"
        )
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (rope.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    return rope.choice("rope_type", _SCALINGS, "default")(np.reciprocal(periods), rope)


def read_frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    """Read a RoPE that its frequencies alone describe."""
    rope = read_rope(config, head_size)
    if rope.scale != 1 or rope.long:
        kind = rope_settings(config).values["rope_type"]
        raise ModelError(f"config.json: rope_type {kind!r} is not supported for layers that have a window")
    return rope.frequencies


def rope_switch(spec: ModelSpec, max_model_len: int) -> int | None:
    """Return the longest sequence that takes longrope's short factors, if a longer one can be served."""
    return spec.long_rope.short_context if spec.long_rope and spec.long_rope.short_context < max_model_len else None


def first_rotation_row(switch: int | None, tokens: int) -> int:
    """Return the row of a table at which a sequence of so many `tokens` finds position 0."""
    return switch if switch is not None and tokens > switch else 0


def rotation_tables(spec: ModelSpec, max_model_len: int) -> tuple[list[NDArray[np.float32]], list[int]]:
    """Return the model's one or two tables, and the index of each layer's. With learned positions it is 0 wide.

    A table `width` wide rotates a head's value `i` with its value `i + width / 2`, and none from `width` on.
    If there is a `rope_switch`, the rows for short sequences come first, and those for long ones follow.
    """
    switch = rope_switch(spec, max_model_len)

    def table(short: Sequence[float], long: Sequence[float] | None, scale: float) -> NDArray[np.float32]:
        if switch is None:
            return rotation_table(short, max_model_len, scale)
        return np.concatenate(
            [rotation_table(short, switch, scale), rotation_table(long or short, max_model_len, scale)]
        )

    long_frequencies = spec.long_rope.frequencies if spec.long_rope else None
    tables = [table(spec.rope_frequencies or (), long_frequencies, spec.rope_scale)]
    if spec.window_rope_frequencies is not None:
        tables.append(table(spec.window_rope_frequencies, None, 1.0))
    return tables, [0 if spec.window(layer) is None else len(tables) - 1 for layer in range(spec.num_layers)]


def rotation_table(frequencies: Sequence[float], length: int, scale: float = 1.0) -> NDArray[np.float32]:
    """Return [length, 2 x frequencies]: each position's cosines, then its sines.

    The angle is rounded to float32 first, as it was when the model was trained.
    """
    angles = np.outer(np.arange(length, dtype=np.float32), np.array(frequencies, np.float32)).astype(np.float64)
    return np.asarray(scale * np.concatenate([np.cos(angles), np.sin(angles)], axis=1), np.float32)
