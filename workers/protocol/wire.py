"""Messages as bytes: length-prefixed msgpack of registered dataclasses and flat arrays.

Nothing is unpickled, so a peer can build only the classes marked with `message`.
"""

import dataclasses
import struct
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

import msgpack
import numpy as np

HEADER = struct.Struct("!I")
"""Precedes each message with its size in bytes."""

_TAG = "\0"
_ARRAY = "ndarray"
_ANY_STRING = "surrogatepass"
"""A path that is not UTF-8, or an error that quotes one, holds lone surrogates."""
_classes: dict[str, type] = {}
_readers: dict[type, Callable[[object], Any]] = {}
"""Each gives a message's class name and values, or only the name if it has none."""

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def message(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that can travel. Tuples in it arrive as lists."""
    return _register(cls, frozen=True)


@dataclass_transform(frozen_default=True)
def frequent_message(cls: type[T]) -> type[T]:
    """The same, but only the type checker keeps it frozen: a frozen dataclass takes five times as long to make."""
    return _register(cls, frozen=False)


def _register(cls: type[T], *, frozen: bool) -> type[T]:
    made: Any = dataclasses.dataclass(frozen=frozen, slots=True)(cls)
    assert made.__name__ not in _classes, f"two messages are named {made.__name__}"
    _classes[made.__name__] = made
    _readers[made] = attrgetter("__class__.__name__", *(field.name for field in dataclasses.fields(made)))
    return made  # type: ignore[no-any-return]


def encode(value: object) -> bytes:
    """Return `value` as one frame, header included."""
    body: bytes = msgpack.packb(value, default=_flatten, unicode_errors=_ANY_STRING)
    return HEADER.pack(len(body)) + body


def decode(body: bytes | bytearray) -> Any:
    """Return the value in a frame's body. Its arrays are read-only."""
    return msgpack.unpackb(body, object_hook=_rebuild, strict_map_key=False, unicode_errors=_ANY_STRING)


def _flatten(value: object) -> dict[str, tuple[object, ...]]:
    if (read := _readers.get(type(value))) is not None:
        values = read(value)
        return {_TAG: values if type(values) is tuple else (values,)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TAG: (_ARRAY, value.dtype.str, value.shape, value.tobytes())}
    raise TypeError(f"{value!r} cannot be sent in a message")


def _rebuild(mapping: dict[Any, Any]) -> object:
    if _TAG not in mapping:
        return mapping
    name, *values = mapping[_TAG]
    if name == _ARRAY:
        dtype, shape, data = values
        return np.frombuffer(data, dtype).reshape(shape)
    return _classes[name](*values)
