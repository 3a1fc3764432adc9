"""`re.sub` for long text. A search holds the GIL, so one over a whole body would stop every stream."""

import re
from collections.abc import Callable
from typing import AnyStr

_WINDOW_CHARS = 2**14


def substitute(
    pattern: re.Pattern[AnyStr], replace: Callable[[re.Match[AnyStr]], AnyStr], text: AnyStr, longest: int
) -> AnyStr:
    """Return `pattern.sub(replace, text)`, for a pattern that matches from 1 to `longest` characters."""
    if len(text) <= _WINDOW_CHARS:
        return pattern.sub(replace, text)
    windows, done, nothing = [], 0, text[:0]
    while done < len(text):
        pieces, end = [], done + _WINDOW_CHARS
        for match in pattern.finditer(text, done, end + longest):
            if match.start() >= end:
                break
            pieces += [text[done : match.start()], replace(match)]
            done = match.end()
        windows.append(nothing.join(pieces) + text[done:end])
        done = max(done, end)
    return nothing.join(windows)
