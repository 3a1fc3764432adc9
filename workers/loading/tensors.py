"""Weights on their way from disk to a back end: NumPy arrays, so that a CPU rank need not import torch."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.quantization.params import QuantParams, join_grids

Array = NDArray[Any]

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""NumPy has no such type. As a record, its bits cannot be mistaken for integers."""
_BFLOAT16_NAN = 0x7FC0

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}


class Weight(NamedTuple):
    """A rank's slice of a matrix [outputs, inputs] or of a vector. It may be a view of a file."""

    values: Array
    bias: Array | None
    grid: QuantParams | None = None
    """If there is one, `values` are its codes: uint8, one to a byte, for the back end to pack."""


class WeightSource(Protocol):
    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight: ...


def convert(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` in one of `DTYPES`, rounded to the nearest even."""
    if array.dtype == dtype:
        return array
    if array.dtype == BFLOAT16:
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype != BFLOAT16:
        return array.astype(dtype, copy=False)
    bits = array.astype(np.float32, copy=False).view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(array)] = _BFLOAT16_NAN  # Rounding would carry some NaNs over into zero or infinity.
    return rounded.view(BFLOAT16)


def dequantize(weight: Weight) -> Weight:
    """Return a quantized weight in float32, and any other as it is."""
    return weight if weight.grid is None else Weight(weight.grid.decode(weight.values), weight.bias)


def stack(*weights: Weight) -> Weight:
    """Join matrices that take the same input, so that one matmul gives all their outputs.

    One kernel reads one kind of code in one grouping, so matrices that differ in either are dequantized.
    """
    if len(weights) == 1:
        return weights[0]
    grids = [weight.grid for weight in weights if weight.grid is not None]
    grid = join_grids(grids) if len(grids) == len(weights) else None
    values = [(weight if grid else dequantize(weight)).values for weight in weights]
    biases = [weight.bias for weight in weights if weight.bias is not None]
    return Weight(join(values), join(biases) if biases else None, grid)


def join(arrays: list[Array]) -> Array:
    """Concatenate arrays, in float32 if their types differ. A lone one is not copied."""
    if len(arrays) == 1:
        return arrays[0]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [convert(array, DTYPES["float32"]) for array in arrays]
    # Copying records is many times slower than copying integers of the same size.
    return np.concatenate([array.view(f"u{array.itemsize}") for array in arrays]).view(arrays[0].dtype)
