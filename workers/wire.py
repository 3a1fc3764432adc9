"""Messages as bytes: length-prefixed msgpack of registered dataclasses and flat arrays.

Nothing is unpickled, so a peer can build only the classes marked with `message`.
"""

import dataclasses
import struct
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
_fields: dict[type, tuple[str, ...]] = {}

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def message(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that can travel. Tuples in it arrive as lists."""
    made: Any = dataclasses.dataclass(frozen=True, slots=True)(cls)
    assert made.__name__ not in _classes, f"two messages are named {made.__name__}"
    _classes[made.__name__] = made
    _fields[made] = tuple(field.name for field in dataclasses.fields(made))
    return made  # type: ignore[no-any-return]


def encode(value: object) -> bytes:
    """Return `value` as one frame, header included."""
    body: bytes = msgpack.packb(value, default=_flatten, unicode_errors=_ANY_STRING)
    return HEADER.pack(len(body)) + body


def decode(body: bytes | bytearray) -> Any:
    """Return the value in a frame's body. Its arrays are read-only."""
    return msgpack.unpackb(body, object_hook=_rebuild, strict_map_key=False, unicode_errors=_ANY_STRING)


def _flatten(value: object) -> dict[str, list[object]]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TAG: [_ARRAY, value.dtype.str, value.shape, value.tobytes()]}
    if (names := _fields.get(type(value))) is None:
        raise TypeError(f"{value!r} cannot be sent in a message")
    return {_TAG: [type(value).__name__, *[getattr(value, name) for name in names]]}


def _rebuild(mapping: dict[Any, Any]) -> object:
    if _TAG not in mapping:
        return mapping
    name, *values = mapping[_TAG]
    if name == _ARRAY:
        dtype, shape, data = values
        return np.frombuffer(data, dtype).reshape(shape)
    return _classes[name](*values)
