"""Text from a server, a model or a file, made safe to print."""

import re

# Controls but for tab and newline, overrides of the writing direction, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_CHARS = 500


def plain(text: str) -> str:
    """Spell out whatever a terminal would obey. It works by the character, so chunks may be cut anywhere."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def plain_line(value: object) -> str:
    """Return `value` as one short line, which cannot pass for several of ours."""
    line = " ".join(plain(str(value)).split())
    return line if len(line) <= _LINE_CHARS else line[:_LINE_CHARS] + "..."
