"""`re.sub` for long text. A search holds the GIL, so one over a whole body would stop every stream."""

import re
from collections.abc import Callable

_WINDOW_CHARS = 2**14


def substitute(pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str], text: str, longest: int) -> str:
    """Return `pattern.sub(replace, text)`, for a pattern that matches from 1 to `longest` characters."""
    if len(text) <= _WINDOW_CHARS:
        return pattern.sub(replace, text)
    windows, done = [], 0
    while done < len(text):
        pieces, end = [], done + _WINDOW_CHARS
        for match in pattern.finditer(text, done, end + longest):
            if match.start() >= end:
                break
            pieces += [text[done : match.start()], replace(match)]
            done = match.end()
        windows.append("".join(pieces) + text[done:end])
        done = max(done, end)
    return "".join(windows)
