"""Quantizing floats. A group's result depends on its own values alone, so it is the same on every rank."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lockstep.workers.quantization.bit_packing import QWeight
from lockstep.workers.quantization.params import BITS, FP8_VALUES, SCALE_DTYPES, QuantParams
from lockstep.workers.quantization.scheme import Scheme

Floats = NDArray[np.float32]

_SPANS = (1.0, 0.96, 0.92, 0.88, 1.04)
"""The shares of a group's range that are tried. Clipping an outlier refines all the other values."""
_TINY = np.float32(1e-30)


def quantize(values: Floats, scheme: Scheme) -> tuple[QWeight, QuantParams]:
    """Quantize rows that start at a group's edge. Values that are not finite give scales that are not."""
    outputs, inputs = values.shape
    size = scheme.group_size or inputs
    if inputs % size:
        values = np.pad(values, ((0, 0), (0, -inputs % size)))
    groups, top = values.reshape(-1, size), 2 ** BITS[scheme.kind] - 1
    with np.errstate(over="ignore", invalid="ignore"):
        fit = _fit_with_zeros if scheme.zero_points else _fit_symmetric
        qweight, scales, zeros = _fit_fp8(groups) if scheme.kind == "fp8" else fit(groups, top)
        scales = scales.astype(SCALE_DTYPES[scheme.kind]).reshape(outputs, -1)
    zeros = None if zeros is None else zeros.reshape(outputs, -1)
    return qweight.reshape(outputs, -1)[:, :inputs], QuantParams(
        scheme.kind, scales, zeros, scheme.groups_of(range(inputs))
    )


def _fit_fp8(groups: Floats) -> tuple[QWeight, Floats, QWeight | None]:
    scales = np.abs(groups).max(axis=1) / np.nanmax(FP8_VALUES)
    return (groups / np.maximum(scales, _TINY)[:, None]).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales, None


def _fit_symmetric(groups: Floats, top: int) -> tuple[QWeight, Floats, QWeight | None]:
    scales = np.abs(groups).max(axis=1) / np.float32(top // 2)
    steps = np.rint(groups / np.maximum(scales, _TINY)[:, None])
    steps += top // 2 + 1
    return steps.astype(np.uint8), scales, None


def _fit_with_zeros(groups: Floats, top: int) -> tuple[QWeight, Floats, QWeight | None]:
    """Try each span, refit its scale by least squares, and keep the one with the least squared error."""
    values = np.ascontiguousarray(groups.T)  # With a group in each column, every loop of NumPy's is a long one.
    low, high = np.minimum(values.min(axis=0), 0), np.maximum(values.max(axis=0), 0)
    middle, widest = (low + high) / 2, np.maximum((high - low) / top, _TINY)
    steps, products = np.empty_like(values), np.empty_like(values)

    def round_to(scales: Floats) -> Floats:
        """Fill `steps` with the quantized values less their zero points, and return the zero points."""
        zeros: Floats = np.rint(top / 2 - middle / scales).clip(0, top)
        np.rint(np.multiply(values, 1 / scales, out=steps), out=steps)
        np.minimum(np.maximum(steps, -zeros, out=steps), top - zeros, out=steps)
        return zeros

    def refit() -> tuple[Floats, Floats]:
        """Return the best scales for `steps`, and how much of the values' squares they account for."""
        overlap = _sum_rows(np.multiply(steps, values, out=products))
        scales = overlap / np.maximum(np.einsum("ij,ij->j", steps, steps), 1)
        return scales, scales * overlap

    best, best_gain = widest, np.zeros_like(widest)
    for span in _SPANS:
        round_to(tried := widest * np.float32(span))
        _, gain = refit()
        best, best_gain = np.where(gain > best_gain, tried, best), np.maximum(gain, best_gain)
    zeros = round_to(best)
    return (steps + zeros).astype(np.uint8).T, refit()[0], zeros.astype(np.uint8)


def _sum_rows(rows: Floats) -> Floats:
    """Add a power of two of rows in place, in an order that their length cannot change as it does NumPy's."""
    while half := len(rows) // 2:
        rows = np.add(rows[:half], rows[half:], out=rows[:half])
    total: Floats = rows[0]
    return total
