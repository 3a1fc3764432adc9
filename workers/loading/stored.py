"""A tensor in a file, as an array mapped from disk."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.tensors import DTYPES, Array

FLOATS = ("F32", "F16", "BF16")
ELEMENTS = {
    "F32": DTYPES["float32"],
    "F16": DTYPES["float16"],
    "BF16": DTYPES["bfloat16"],
    "I32": np.dtype(np.uint32),
    "I64": np.dtype(np.uint64),
    "I8": np.dtype(np.uint8),
    "F8_E4M3": np.dtype(np.uint8),
}
"""By safetensors' names. Codes and indices come as unsigned bits."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """In elements; None if the rows follow one another."""

    @property
    def span(self) -> int:
        """Count the elements from the first to the last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def map(self, dtypes: tuple[str, ...] = FLOATS) -> Array:
        """Return a read-only view of the file. Only pages that are touched are read, and it unmaps itself."""
        if self.dtype not in dtypes:
            raise ModelError(f"{self.name} is stored as {self.dtype}; these are supported: {', '.join(dtypes)}")
        element = ELEMENTS[self.dtype]
        strides = self.strides and tuple(stride * element.itemsize for stride in self.strides)
        mapped = np.memmap(self.path, np.uint8, "r", self.offset, self.span * element.itemsize)
        return np.ndarray(self.shape, element, mapped, strides=strides)
