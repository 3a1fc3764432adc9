"""Weights on their way from disk to a back end: NumPy arrays, so that a CPU rank need not import torch."""

from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lockstep.workers.quantization.params import QuantParams, join_quant_params

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}


class Weight(NamedTuple):
    """A rank's slice of a matrix [outputs, inputs] or of a vector. It may be a view of a file."""

    values: Array
    bias: Array | None
    quant: QuantParams | None = None
    """If set, `values` are quantized: uint8, one to a byte, for the back end to pack."""


class WeightSource(Protocol):
    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight: ...


def convert(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` in one of `DTYPES`, rounded to the nearest even. It is copied only if its type changes."""
    return array.astype(dtype, copy=False)


def dequantize(weight: Weight) -> Weight:
    """Return a quantized weight in float32, and any other as it is."""
    return weight if weight.quant is None else Weight(weight.quant.decode(weight.values), weight.bias)


def stack(*weights: Weight) -> Weight:
    """Join matrices that take the same input, so that one matmul gives all their outputs.

    One kernel reads one kind of code in one grouping, so matrices that differ in either are dequantized.
    """
    if len(weights) == 1:
        return weights[0]
    quants = [weight.quant for weight in weights if weight.quant is not None]
    quant = join_quant_params(quants) if len(quants) == len(weights) else None
    values = [(weight if quant else dequantize(weight)).values for weight in weights]
    biases = [weight.bias for weight in weights if weight.bias is not None]
    return Weight(join(values), join(biases) if biases else None, quant)


def join(arrays: list[Array]) -> Array:
    """Concatenate arrays, in float32 if their types differ. A lone one is not copied."""
    if len(arrays) == 1:
        return arrays[0]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [convert(array, DTYPES["float32"]) for array in arrays]
    return np.concatenate(arrays)
