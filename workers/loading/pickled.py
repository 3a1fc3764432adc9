"""Where the tensors lie in a file from `torch.save`.

`torch.load` would cost every rank torch's import, and keep the whole file mapped or read. Here the pickle can
name nothing but tensors and a dictionary of them, and none of what it names is imported.
"""

import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.stored import StoredTensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT = struct.Struct("<q")
_ZIP_ENTRY = struct.Struct("<26xHH")


class _Element(NamedTuple):
    dtype: str
    size_bytes: int


class _Storage(NamedTuple):
    element: _Element
    key: str


class _View(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDict(dict[str, Any]):
    """Unlike a plain dictionary, it can take the attributes that torch saves with one."""


_STORAGES = {
    "FloatStorage": _Element("F32", 4),
    "HalfStorage": _Element("F16", 2),
    "BFloat16Storage": _Element("BF16", 2),
    "DoubleStorage": _Element("F64", 8),
    "LongStorage": _Element("I64", 8),
    "IntStorage": _Element("I32", 4),
    "ShortStorage": _Element("I16", 2),
    "CharStorage": _Element("I8", 1),
    "ByteStorage": _Element("U8", 1),
    "BoolStorage": _Element("BOOL", 1),
}


class _WeightsOnly(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.elements: dict[str, _Element] = {}

    def find_class(self, module: str, name: str) -> Any:
        builders: dict[str, Callable[..., object]] = {
            "collections.OrderedDict": lambda *pairs: _StateDict(*pairs),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if found := builders.get(f"{module}.{name}") or (module == "torch" and _STORAGES.get(name)):
            return found
        raise ModelError(
            f"{self._path} holds more than weights, as it refers to {module}.{name}: save the model as safetensors"
        )

    def persistent_load(self, reference: Any) -> _Storage:
        _, element, key, *_ = reference
        self.elements[key] = element
        return _Storage(element, key)


def read_pickled(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            state, extents = (_read_zip if is_zip else _read_legacy)(file, path)
        return [_locate(name, view, extents, path) for name, view in state.items() if isinstance(view, _View)]
    except ModelError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelError(f"{path} is cut short or damaged ({error!r}): download it again") from error


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, range]]:
    """Each storage is an entry of an archive that is not compressed."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ModelError(f"{path} has been compressed, so it cannot be mapped: save the model as safetensors")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ModelError(f"{path} was saved on a big-endian machine: save the model as safetensors")
        with archive.open(entries["data.pkl"]) as pickled:
            state = _WeightsOnly(pickled, path).load()
    extents = {}
    for name, entry in entries.items():
        file.seek(entry.header_offset)
        start = entry.header_offset + _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size)))
        extents[name.removeprefix("data/")] = range(start, start + entry.file_size)
    return state, extents


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, range]]:
    """Before torch 1.6: three pickles of preamble, the state, the storages' order, then each after its length."""
    if [_WeightsOnly(file, path).load() for _ in range(3)][:1] != [_LEGACY_MAGIC]:
        raise ValueError("it does not start as torch's files do")
    unpickler = _WeightsOnly(file, path)
    state, extents = unpickler.load(), {}
    for key in _WeightsOnly(file, path).load():
        (count,) = _LEGACY_COUNT.unpack(file.read(_LEGACY_COUNT.size))
        extents[key] = range(file.tell(), file.seek(count * unpickler.elements[key].size_bytes, 1))
    if file.tell() > path.stat().st_size:
        raise EOFError("the last tensor is incomplete")
    return state, extents


def _locate(name: str, view: _View, extents: dict[str, range], path: Path) -> StoredTensor:
    (dtype, size_bytes), extent = view.storage.element, extents[view.storage.key]
    start = extent.start + view.first * size_bytes
    tensor = StoredTensor(name, path, start, dtype, tuple(view.shape), tuple(view.strides))
    if min(view.first, 0, *view.shape, *view.strides) < 0 or start + tensor.span * size_bytes > extent.stop:
        raise ValueError(f"{name} lies outside its storage")
    return tensor
