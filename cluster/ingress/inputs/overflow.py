"""Finds that a huge text has too many tokens without tokenizing it whole, which takes hundreds of bytes a token."""

from collections.abc import Callable

from lockstep.cluster.ingress.errors import ApiError

_WINDOW_CHARS = 2**16
_CUT_TOKENS = 64
"""Far more than cutting a text in two adds to its tokens."""

_CHARS_A_TOKEN = 8
"""About twice what prose and code have."""
_LEAST_MAX_CHARS = 2**20

Encode = Callable[[str], list[int]]


def max_chars(max_tokens: int) -> int:
    """Return the longest text worth tokenizing. The cost is by the character, and a token can have over a hundred."""
    return max(_CHARS_A_TOKEN * max_tokens, _LEAST_MAX_CHARS)


def overflows(text: str, encode: Encode, max_tokens: int) -> bool:
    """Whether `text` surely has more than `max_tokens`. False says only that it is safe to tokenize."""
    if len(text) <= _WINDOW_CHARS or len(text.encode()) <= max_tokens:
        return False
    tokens = 0
    for start in range(0, len(text), _WINDOW_CHARS):
        tokens += len(encode(text[start : start + _WINDOW_CHARS])) - _CUT_TOKENS
        if tokens > max_tokens:
            return True
    return False


def encode_within(text: str, encode: Encode, max_tokens: int, field: str) -> list[int]:
    """Encode a text that is only counted, and so may be longer than the context."""
    check_chars(len(text), max_tokens, field)
    if overflows(text, encode, max_tokens) or len(tokens := encode(text)) > max_tokens:
        raise too_long_to_count(field, f"more than {max_tokens} tokens", max_tokens)
    return tokens


def check_chars(chars: int, max_tokens: int, field: str) -> None:
    if chars > max_chars(max_tokens):
        raise too_long_to_count(field, f"{chars} characters", max_tokens)


def too_long_to_count(field: str, size: str, max_tokens: int) -> ApiError:
    return ApiError(
        f"`{field}` has {size}, and this route takes at most {max_tokens} tokens and {max_chars(max_tokens)} "
        "characters. Split it. The limit is twice the context, or a sixteenth of --max-prompt-tokens-per-request "
        "if that is more.",
        param=field,
    )
