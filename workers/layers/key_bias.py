"""Keeping attention accurate when keys have a large bias, as Qwen2's do.

A bias of 300 leaves bfloat16 no bits for the part of a key that depends on the token. So the bias is added in float32,
inside attention, and its steady part is taken off each rotated key before the key is rounded. That lowers all of a
query's scores by one amount, which the softmax ignores.
"""

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.rope import Rope
from lockstep.workers.ops.attention import AttentionArguments, Heads

_STEADY_RADIANS = 1 / 4096
"""A pair that turns by less than this at each position stays near its bias through most prompts."""
_FP8_ROUNDING = 0.026
"""The root mean square of e4m3's relative error."""
_LARGEST_SCORE_ERROR = 0.5
"""fp8 moves the scores of a model with no such bias by about 0.1."""


def key_offset(bias: NDArray[np.float32], rope: Rope, heads: Heads) -> NDArray[np.float32]:
    """Return [KV heads, head size]: the steady part of the keys' bias. `bias` is the rank's, of all three."""
    turning = np.tile(np.array(rope.frequencies) < _STEADY_RADIANS, 2) * rope.scale
    steady = np.concatenate([turning, np.ones(heads.size - len(turning))], dtype=np.float32)
    return bias.reshape(-1, heads.size)[heads.queries :][: heads.kv] * steady


def check_fp8_cache(bias: NDArray[np.float32], rope: Rope, how: AttentionArguments, layer: int, context: int) -> None:
    """Raise `ModelError` if what stays of the keys' bias is too large for fp8."""
    frequencies, heads = np.array(rope.frequencies), how.heads
    pairs, by_head = len(frequencies), bias.reshape(-1, heads.size)
    sizes = np.hypot(by_head[:, :pairs], by_head[:, pairs : 2 * pairs])
    queries, keys = sizes[: heads.queries], sizes[heads.queries :][heads.kv_head_of]
    staying = np.where(frequencies < _STEADY_RADIANS, np.minimum(frequencies * context, 2), 1)
    error = _FP8_ROUNDING * how.scale * np.linalg.norm(staying * keys * (queries + 1), axis=1).max()
    if error > _LARGEST_SCORE_ERROR:
        raise ModelError(
            f"--kv-cache-dtype fp8 cannot hold this model's keys: their bias reaches {keys.max():.0f} in layer "
            f"{layer}, so rounding would move attention scores by about {error:.1f}, and the limit is "
            f"{_LARGEST_SCORE_ERROR}. Drop the flag"
        )
