"""A tensor in a file, as an array mapped from disk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lockstep.workers.errors import ModelError
from lockstep.workers.weights import DTYPES, Array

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
"""By safetensors' names. Quantized values and indices come as unsigned bits."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    open: Callable[[], Array]

    def map(self, dtypes: tuple[str, ...] = FLOATS) -> Array:
        """Return a view of the file. Only pages that are touched are read."""
        if self.dtype not in dtypes:
            raise ModelError(f"{self.name} is stored as {self.dtype}; these are supported: {', '.join(dtypes)}")
        return self.open()
