"""Matrices in the order that the matmul reads them.

A matrix is cut into panels of `PANEL_COLUMNS` outputs, each stored as [inputs, PANEL_COLUMNS], so a
panel is one stream. In bfloat16 the two halves of a panel's row are interleaved: a shift then widens one
half to float32, and a mask the other.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.backends.cpu.arena import Arena
from workers.backends.cpu.native.host import PANEL_COLUMNS
from workers.backends.cpu.native.vectors import padded
from workers.loading.tensors import BFLOAT16, DTYPES, Array, Weight, convert

_KERNEL_TYPES = {DTYPES["float32"]: np.float32, DTYPES["float16"]: np.uint16, BFLOAT16: np.int16}
_CACHE_LINE = 64
_VALUES_AT_ONCE = 2**19
_FLOAT16_MAX = np.finfo(np.float16).max


@dataclass(frozen=True)
class PackedMatrix:
    panels: Array
    """[panels, inputs, PANEL_COLUMNS], typed as `native.vectors` describes."""
    bias: NDArray[np.float32]
    outputs: int

    @property
    def interleaved(self) -> bool:
        return bool(self.panels.dtype == np.int16)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros that start on a cache line and may be overrun by one. Pages cost nothing until touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    zeros: Array = memory[start : start + size].view(dtype).reshape(shape)
    return zeros


def pack_vector(values: Array | None, length: int) -> NDArray[np.float32]:
    vector = aligned_zeros((padded(length),), np.float32)
    if values is not None:
        vector[:length] = convert(values, DTYPES["float32"])
    return vector


def pack_matrix(weight: Weight, dtype: np.dtype[Any], arena: Arena) -> PackedMatrix:
    """Pack a few panels at a time, so that no second copy of the matrix is ever held."""
    outputs, inputs = weight.values.shape
    if dtype == np.float16 and weight.values.dtype == np.float32 and _overflows_float16(weight.values):
        dtype = DTYPES["float32"]
    panels = arena.zeros((-(-outputs // PANEL_COLUMNS), inputs, PANEL_COLUMNS), _KERNEL_TYPES[dtype])
    step = max(1, _VALUES_AT_ONCE // (inputs * PANEL_COLUMNS))
    for first in range(0, len(panels), step):
        target = panels[first : first + step]
        rows = convert(weight.values[first * PANEL_COLUMNS : (first + step) * PANEL_COLUMNS], dtype).view(panels.dtype)
        if missing := len(target) * PANEL_COLUMNS - len(rows):
            rows = np.pad(rows, ((0, missing), (0, 0)))
        if dtype == BFLOAT16:
            halves = rows.view(np.uint16).reshape(len(target), 2, -1, inputs)
            target.view(np.uint32)[:] = (halves[:, 0] | halves[:, 1].astype(np.uint32) << 16).transpose(0, 2, 1)
        else:
            target[:] = rows.reshape(len(target), -1, inputs).transpose(0, 2, 1)
    return PackedMatrix(panels, pack_vector(weight.bias, outputs), outputs)


def _overflows_float16(values: Array) -> bool:
    return values.size > 0 and bool(max(values.max(), -values.min()) > _FLOAT16_MAX)
