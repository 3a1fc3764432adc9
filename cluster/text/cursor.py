"""A place in text that is still arriving. A method that needs more of it yields, and is resumed once there is."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"[ \t\r\n]*")


class Cursor:
    """No result depends on where the text was cut. What is passed stays until it is taken."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False

    def take(self) -> str:
        passed, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return passed

    def peek(self) -> Reading[str]:
        """Return the next character, or nothing at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def accept(self, literal: str) -> Reading[bool]:
        """Pass `literal`, if it comes next."""
        while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
            if self.has_ended or not literal.startswith(ahead):
                return False
            yield
        self.at += len(literal)
        return True

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Pass and return a run of characters, given as `[...]*`."""
        start = self.at
        while True:
            run = characters.match(self.text, self.at)
            assert run, "a run can be empty"
            self.at = run.end()
            if self.at < len(self.text) or self.has_ended:
                return self.text[start : self.at]
            yield

    def send_until(self, marker: str, padding: str, send: Callable[[str], None]) -> Reading[bool]:
        """Send all text up to `marker` and the `padding` characters before it. Return whether it came."""
        while True:
            found = self.text.find(marker, self.at)
            if found < 0 and self.has_ended:
                self.at = len(self.text)
            else:
                end = found if found >= 0 else self._start_of_partial(marker)
                self.at = len(self.text[:end].rstrip(padding))
            send(self.take())
            if found >= 0 or self.has_ended:
                return found >= 0
            yield

    def send_rest(self, send: Callable[[str], None]) -> Reading[None]:
        while True:
            self.at = len(self.text)
            send(self.take())
            if self.has_ended:
                return
            yield

    def _start_of_partial(self, marker: str) -> int:
        """A marker's first character is nowhere else in it."""
        start = self.text.rfind(marker[0], -len(marker))
        return start if start >= 0 and marker.startswith(self.text[start:]) else len(self.text)
