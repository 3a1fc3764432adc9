"""Random inputs for the check. Every value is exact in bfloat16, so all back ends start from the same numbers."""

import zlib
from dataclasses import replace

import numpy as np

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.loading.dummy import made_up_matrix
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.loading.tensors import BFLOAT16, DTYPES, Array, Weight, convert
from lockstep.workers.specs.sharding import slice_weights

_FEWEST_OUTPUTS = 71
"""More than a tile of any kernel, and no multiple of one."""


def noise(seed: int, *shape: int, deviation: float = 1.0) -> Array:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(deviation)
    return convert(convert(values, BFLOAT16), DTYPES["float32"])


class RandomWeights:
    """In the model's shapes and formats. Biases, norms and scales vary, as constant ones would hide a wrong index."""

    def __init__(self, context: RankContext, most_weights: int | None = None) -> None:
        self._spec, self._quantization = context.spec, context.config.quantization
        self._slices, self._most_weights = slice_weights(context.spec, context.shard), most_weights

    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight:
        part, seed = self._slices[role], zlib.crc32(f"{role} {layer} {expert}".encode())
        if self._most_weights:
            rows, columns = part.ranges
            part = replace(part, ranges=(rows[: max(_FEWEST_OUTPUTS, self._most_weights // len(columns))], columns))
        outputs, random = len(part.ranges[0]), np.random.default_rng(seed)
        bias = noise(seed + 1, outputs, deviation=0.5) if part.has_bias else None
        if len(part.ranges) == 1:
            return Weight(noise(seed, outputs, deviation=0.25) + np.float32(1 - self._spec.norm_offset), bias)
        scheme = scheme_for(self._spec, self._quantization, role, layer, expert)
        values, _, grid = made_up_matrix(part, scheme, self._spec.dtype, random, len(part.ranges[1]) ** -0.5)
        if grid is not None:
            scales = grid.scales * random.choice(np.array([0.5, 1, 1.5], grid.scales.dtype), grid.scales.shape)
            zeros = None if grid.zeros is None else grid.zeros - random.integers(2, size=scales.shape, dtype=np.uint8)
            grid = replace(grid, scales=scales, zeros=zeros)
        return Weight(values, bias, grid)
