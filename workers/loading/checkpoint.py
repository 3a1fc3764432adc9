"""Which files of a folder hold the weights, and where each tensor lies in them."""

import json
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.pickled import read_pickled
from lockstep.workers.loading.stored import ELEMENTS, StoredTensor, damaged
from lockstep.workers.specs.config import read_json
from lockstep.workers.weights import Array

Wanted = Callable[[str], bool]
"""Takes a tensor's name. Of the files that an index names, one with no wanted tensor is left out."""


def every_tensor(name: str) -> bool:
    return True


class WeightFiles(NamedTuple):
    single_file: str
    """A name, or a pattern for one."""
    index_file: str = ""

    def files_in(self, folder: Path, wanted: Wanted = every_tensor) -> list[str]:
        if len(found := sorted(path.name for path in folder.glob(self.single_file) if path.exists())) > 1:
            raise ModelError(f"{folder} has {' and '.join(found)}: rename the one to serve to {SINGLE_FILE}")
        if found or not (folder / self.index_file).is_file():
            return found
        weight_map = read_json(folder / self.index_file).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ModelError(f"{folder / self.index_file} has no weight_map")
        return sorted({str(file) for name, file in weight_map.items() if wanted(name)})


SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SAFETENSORS = WeightFiles(SINGLE_FILE, INDEX_FILE)
PICKLED = WeightFiles("pytorch_model.bin", "pytorch_model.bin.index.json")
AUTO_GPTQ = WeightFiles("gptq_model-*.safetensors")
LAYOUTS = {"auto": (SAFETENSORS, PICKLED, AUTO_GPTQ), "safetensors": (SAFETENSORS, AUTO_GPTQ), "pt": (PICKLED,)}
"""What each `--load-format` looks for, in order."""

_HEADER_SIZE = struct.Struct("<Q")
_LFS_POINTER = b"version https://git-lfs"


def list_weight_files(folder: Path, load_format: str = "auto", wanted: Wanted = every_tensor) -> list[str]:
    """Name the files that hold the weights, and no leftovers beside them. If there are none, name the likeliest."""
    for layout in LAYOUTS[load_format]:
        if names := layout.files_in(folder, wanted):
            return names
    return [LAYOUTS[load_format][0].single_file]


def index_checkpoint(folder: Path, load_format: str = "auto", wanted: Wanted = every_tensor) -> dict[str, StoredTensor]:
    """Find every tensor in the files that have a wanted one, reading only their headers."""
    tensors: dict[str, StoredTensor] = {}
    for path in (folder / name for name in list_weight_files(folder, load_format, wanted)):
        _check_present(path, load_format)
        tensors |= {tensor.name: tensor for tensor in index_file(path)}
    return tensors


def index_file(path: Path) -> list[StoredTensor]:
    _check_readable(path)
    return read_pickled(path) if path.suffix == ".bin" else _read_header(path)


def _check_present(path: Path, load_format: str) -> None:
    if not path.is_file():
        wanted = ", or else ".join(
            f"{single} or all that {index} names" if index else single for single, index in LAYOUTS[load_format]
        )
        raise ModelError(f"{path} is missing: with --load-format {load_format} the weights must be {wanted}")


def _check_readable(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if start == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the weights: run `git lfs install --local && git lfs pull` in its folder"
        )


def _read_header(path: Path) -> list[StoredTensor]:
    # The library checks the file. It cannot hand bfloat16 to NumPy, so the offsets are read here.
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            (size,) = _HEADER_SIZE.unpack(file.read(_HEADER_SIZE.size))
            header = json.loads(file.read(size))
    except (SafetensorError, OSError) as error:
        raise damaged(path, str(error)) from error
    header.pop("__metadata__", None)
    start = _HEADER_SIZE.size + size
    return [
        StoredTensor(name, entry["dtype"], tuple(entry["shape"]), partial(_map, path, start, entry))
        for name, entry in header.items()
    ]


def _map(path: Path, start: int, entry: dict[str, Any]) -> Array:
    """The view is read-only, and unmaps itself."""
    first, end = entry["data_offsets"]
    return np.ndarray(
        entry["shape"], ELEMENTS[entry["dtype"]], np.memmap(path, np.uint8, "r", start + first, end - first)
    )
