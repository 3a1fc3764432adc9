"""The safetensors files of a folder, as arrays mapped from disk."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from workers.errors import ModelError
from workers.loading.tensors import DTYPES, Array
from workers.models.config import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_FLOATS = {"F32": DTYPES["float32"], "F16": DTYPES["float16"], "BF16": DTYPES["bfloat16"]}
_HEADER_SIZE = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def map(self) -> Array:
        """Return a read-only view of the file. Only pages that are touched are read, and it unmaps itself."""
        if self.dtype not in _FLOATS:
            raise ModelError(f"{self.name} is stored as {self.dtype}; these are supported: {', '.join(_FLOATS)}")
        return np.asarray(np.memmap(self.path, _FLOATS[self.dtype], "r", self.offset, self.shape))


def list_weight_files(folder: Path) -> list[str]:
    """Name the files that hold the weights, and no leftovers beside them."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{folder / INDEX_FILE} has no weight_map")
    return sorted(set(map(str, weight_map.values())))


def index_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Find every tensor, reading only the files' headers."""
    return {tensor.name: tensor for name in list_weight_files(folder) for tensor in _read_header(folder / name)}


def _read_header(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise ModelError(f"{path} is missing: the weights must be {SINGLE_FILE}, or all that {INDEX_FILE} names")
    # The library checks the file. It cannot hand bfloat16 to NumPy, so the offsets are read here.
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            (size,) = _HEADER_SIZE.unpack(file.read(_HEADER_SIZE.size))
            header = json.loads(file.read(size))
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is cut short or damaged ({error}): download it again") from error
    header.pop("__metadata__", None)
    start = _HEADER_SIZE.size + size
    return [
        StoredTensor(name, path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]
