"""A request's bytes as a JSON object, within the limits on size and depth."""

import json
import math
import re
from typing import Any

from starlette.requests import ClientDisconnect, Request

from cluster.ingress.errors import ApiError

# Escaped backslashes and whole pairs are matched only to be stepped over.
_ESCAPE = re.compile(r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<half>u[dD][89a-fA-F][\da-fA-F]{2}))")


async def read_body(request: Request, max_bytes: int) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise _too_large(declared, max_bytes)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise _too_large(f"at least {len(body)}", max_bytes)
    except ClientDisconnect:
        raise ApiError("The connection closed before the body ended.") from None
    return bytes(body)


def parse_object(body: bytes, max_depth: int) -> dict[str, Any]:
    """Parse `body`. Half of a surrogate pair becomes U+FFFD, so every string returned is valid UTF-8.

    This uses the standard parser because orjson rounds integers past 64 bits, which a seed may be.
    """
    constants: list[str] = []

    def note_constant(name: str) -> float:
        constants.append(name)
        return math.nan

    try:
        value = json.loads(_mend_surrogates(body.decode("utf-8-sig")), parse_constant=note_constant)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.")
    if body.count(b"[") + body.count(b"{") > max_depth and _is_deeper(value, max_depth):
        raise _too_deep(max_depth)
    if constants:
        param = next((name for name, item in value.items() if item is math.nan), None)
        raise ApiError(f"{constants[0]} is not valid JSON. Send a finite number.", param=param)
    return value


def _mend_surrogates(text: str) -> str:
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPE.sub(lambda escape: "\\ufffd" if escape["half"] else escape[0], text)


def _is_deeper(value: dict[str, Any], max_depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)


def _too_large(size: str, max_bytes: int) -> ApiError:
    message = f"The body is {size} bytes, and the limit is {max_bytes}. Split the request."
    return ApiError(message, status=413, code="request_too_large")


def _too_deep(max_depth: int) -> ApiError:
    return ApiError(f"The body's JSON is nested more than {max_depth} levels deep, the limit. Flatten it.")
