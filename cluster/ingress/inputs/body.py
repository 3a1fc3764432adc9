"""A request's bytes as a JSON object, within the limits on size, depth and items."""

import json
import math
import re
from typing import Any

from starlette.requests import ClientDisconnect, Request

from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.text.substitution import substitute

_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w"  # Escaped backslashes and whole pairs are only stepped over.
    rb"|(?P<half>\\u[dD][89a-fA-F][\da-fA-F]{2}|\xed[\xa0-\xbf][\x80-\xbf])"
)
_PAIR_BYTES = 12
_OTHER_NUMBERS = 2**16
"""Room for the numbers of a request that are not its prompts' tokens."""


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


class TooManyItemsError(ApiError):
    def __init__(self, max_items: int) -> None:
        super().__init__(
            f"The request's JSON has more than {max_items} arrays, objects and strings, the limit "
            "(--max-json-items). Split the request."
        )


class TooManyNumbersError(ApiError):
    def __init__(self, max_numbers: float) -> None:
        super().__init__(
            f"The request has more than {max_numbers} token ids and other numbers, the limit "
            f"(--max-prompt-tokens-per-request, and {_OTHER_NUMBERS} more). Split the request."
        )


def most_numbers(config: IngressConfig, max_model_len: int) -> int:
    """Return how many a request may hold. A body has room for ten times more, which would take seconds to read."""
    return max(config.max_prompt_tokens_per_request, max_model_len) + _OTHER_NUMBERS


class JsonReader:
    """Parses objects that together hold at most `max_items` arrays, objects and strings.

    The parser holds the GIL while it builds those, and so does the garbage collector while it walks them.
    """

    def __init__(self, max_depth: int, max_items: int, max_numbers: float = math.inf) -> None:
        self._max_depth = max_depth
        self._max_numbers = max_numbers
        self._max_items = self._items_left = max_items

    def parse_object(self, body: bytes) -> dict[str, Any]:
        """Parse `body`. Half of a surrogate pair becomes U+FFFD, so every string returned is valid UTF-8.

        This uses the standard parser because orjson rounds integers past 64 bits, which a seed may be.
        """
        containers = self._count_items(body)
        constants: list[str] = []

        def note_constant(name: str) -> float:
            constants.append(name)
            return math.nan

        try:
            value = json.loads(
                _mend_surrogates(body),
                parse_constant=note_constant,
                # Token ids come in millions. Unlike a built-in, a call into Python lets other threads run.
                parse_int=lambda digits: int(digits),
                parse_float=lambda digits: float(digits),
            )
        except RecursionError:
            raise _too_deep(self._max_depth) from None
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(value, dict):
            raise ApiError("The body must be a JSON object.")
        if containers > self._max_depth and _is_deeper(value, self._max_depth):
            raise _too_deep(self._max_depth)
        if constants:
            param = next((name for name, item in value.items() if item is math.nan), None)
            raise ApiError(f"{constants[0]} is not valid JSON. Send a finite number.", param=param)
        return value

    def _count_items(self, body: bytes) -> int:
        """Take the items of `body` from those left, without building any. Return how many are not strings."""
        if b"\0" in body:  # JSON in UTF-8 has none. In UTF-16 any character could pass for a quote, and hide items.
            raise ApiError("The body is not valid JSON in UTF-8: it has a zero byte.")
        # With these two escapes gone, each quote opens or closes a string.
        plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._take(plain.count(b'"') // 2)
        between_strings = b"".join(plain.split(b'"')[::2])
        containers = between_strings.count(b"[") + between_strings.count(b"{")
        self._take(containers)
        # A value follows each comma, and at most `max_items` values are arrays, objects or strings.
        if between_strings.count(b",") - self._max_items > self._max_numbers:
            raise TooManyNumbersError(self._max_numbers)
        return containers

    def _take(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise TooManyItemsError(self._max_items)


def _mend_surrogates(body: bytes) -> bytes:
    """`json.loads` lets half of a pair through, escaped or not, and no tokenizer takes one."""
    if not any(start in body for start in (b"\\ud", b"\\uD", b"\xed")):
        return body
    return substitute(_SURROGATE, lambda found: "\ufffd".encode() if found["half"] else found[0], body, _PAIR_BYTES)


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
