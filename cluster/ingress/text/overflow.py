"""Finds that a huge text has too many tokens without tokenizing it whole, which takes hundreds of bytes a token."""

from collections.abc import Callable

from cluster.ingress.errors import ApiError

_WINDOW_CHARS = 2**16
_CUT_TOKENS = 64
"""Far more than cutting a text in two adds to its tokens."""

Encode = Callable[[str], list[int]]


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
    """Encode a text that no context bounds."""
    if overflows(text, encode, max_tokens):
        raise ApiError(
            f"`{field}` has more than {max_tokens} tokens, the limit (--max-prompt-tokens-per-request). Split it.",
            param=field,
        )
    return encode(text)
