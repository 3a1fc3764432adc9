"""Refusing the fields of a protocol that it would be wrong to ignore."""

import reprlib
from collections.abc import Mapping
from typing import Any

from cluster.ingress.errors import ApiError

Unsupported = Mapping[str, tuple[object, ...]]
"""Each field's name, with the values beside null that ask for nothing."""


def refuse_unsupported(data: Mapping[str, Any], fields: Unsupported, remedy: str = "Leave it out.") -> None:
    for name, neutral in fields.items():
        if (value := data.get(name)) is not None and value not in neutral:
            message = f"`{name}` is not supported, so it cannot be {reprlib.repr(value)}. {remedy}"
            raise ApiError(message, param=name, code="unsupported_parameter")
