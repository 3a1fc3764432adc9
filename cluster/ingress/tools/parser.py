"""Sorts a reply's text into reasoning, content and tool calls as it arrives, in one pass."""

import json
import re
from typing import Any

from lockstep.cluster.ingress.job import CallDelta
from lockstep.cluster.ingress.tools.formats import ARGUMENTS, CALL_ID, END_THINK, THINK, Layout
from lockstep.cluster.text.cursor import Cursor, Reading

HELD_ARGUMENT_CHARS = 256
"""A call that no grammar guarantees is held until it proves whole, or until its arguments are this long."""

_SPACE = " \t\r\n"
_NEWLINES = re.compile(r"\n*")
_BETWEEN_CALLS = re.compile(r"[ \t\r\n;,]*")
_NAME = re.compile(r"[^\[{\n]*")
_OUTSIDE_STRINGS = frozenset('{}[]:,"0123456789+-.eEtruefalsenull' + _SPACE)


class _NotACallError(Exception):
    """The text at the cursor cannot go on a call."""


class ReplyParser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._format = layout.format
        self._cursor = Cursor()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[CallDelta] = []
        self._call_count = 0
        self._is_in_call = False
        """Whether a call has been announced and its arguments are not yet whole."""
        self._has_broken_call = False
        self.is_reasoning = layout.thinking == "begun"
        self._reading = self._reply()

    @property
    def has_whole_calls(self) -> bool:
        return self._call_count > 0 and not self._has_broken_call

    def push(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def finish(self) -> None:
        self._cursor.has_ended = True
        next(self._reading, None)

    def drain(self) -> tuple[str, str, list[CallDelta]]:
        """Return the reasoning, content and calls gained since the last time."""
        gained = "".join(self._reasoning), "".join(self._content), self._calls
        self._reasoning.clear()
        self._content.clear()
        self._calls = []
        return gained

    def _reply(self) -> Reading[None]:
        cursor = self._cursor
        if self._layout.thinking != "never":
            yield from self._thought()
        if not self._layout.tool_names:
            yield from cursor.send_rest(self._content.append)
            return
        may_be_bare = self._format.is_bare
        while may_be_bare or (yield from cursor.send_until(self._format.opener, _SPACE, self._content.append)):
            try:
                yield from self._opened_calls()
                may_be_bare = self._format.is_bare
            except _NotACallError:
                self._has_broken_call |= self._is_in_call
                self._is_in_call = may_be_bare = False
                self._content.append(cursor.take())

    def _thought(self) -> Reading[None]:
        """The newlines around a thought are the template's, which puts them back."""
        cursor = self._cursor
        yield from cursor.span()
        if not (yield from cursor.accept(THINK)):
            cursor.at = 0
            if not self.is_reasoning:
                return
        self.is_reasoning = True
        yield from cursor.span(_NEWLINES)
        cursor.take()
        if (yield from cursor.send_until(END_THINK, "\n", self._reasoning.append)):
            self.is_reasoning = False
            yield from cursor.span(_NEWLINES)
            for literal in (END_THINK, "\n", "\n"):
                yield from cursor.accept(literal)
            cursor.take()

    def _opened_calls(self) -> Reading[None]:
        """Read an opener, the calls that it opens, and the punctuation after them."""
        cursor = self._cursor
        yield from cursor.span()
        yield from cursor.accept(self._format.opener)
        yield from cursor.span()
        if self._format.shape == "object":
            yield from self._object_call()
            yield from cursor.span()
            yield from cursor.accept(self._format.closer)
        elif (yield from cursor.accept("[")):
            yield from self._object_call()
            while (yield from self._punctuation(",")):
                yield from self._object_call()
            yield from cursor.accept("]")
        else:
            yield from self._named_call()
        yield from cursor.span(_BETWEEN_CALLS) if self._format.is_bare else cursor.span()
        cursor.take()

    def _named_call(self) -> Reading[None]:
        cursor = self._cursor
        name = self._known((yield from cursor.span(_NAME)).strip())
        if (yield from cursor.accept(CALL_ID)):
            yield from cursor.span(_NAME)
        yield from cursor.accept(ARGUMENTS)
        self._end_call(name, (yield from self._arguments(name)))

    def _object_call(self) -> Reading[None]:
        name, arguments = None, None
        yield from self._expect("{")
        while True:
            key = yield from self._string()
            yield from self._expect(":")
            if key == "name" and name is None:
                name = self._known((yield from self._string()))
            elif key in ("arguments", "parameters") and arguments is None:
                arguments = yield from self._arguments(name)
            elif key in ("id", "type"):
                yield from self._string()
            else:
                raise _NotACallError
            if not (yield from self._punctuation(",")):
                break
        if not (yield from self._cursor.accept("}")) and not self._is_in_call:
            raise _NotACallError
        self._end_call(self._known(name), "{}" if arguments is None else arguments)

    def _arguments(self, name: str | None) -> Reading[str]:
        """Read a JSON object, and return as much of it as has not been sent."""
        cursor = self._cursor
        yield from cursor.span()
        if (yield from cursor.peek()) != "{":
            raise _NotACallError
        held_chars = 0 if self._layout.must_call else HELD_ARGUMENT_CHARS
        start, depth, is_in_string, is_escaped = cursor.at, 0, False, False
        while char := (yield from cursor.peek()):
            if is_in_string:
                is_in_string, is_escaped = is_escaped or char != '"', char == "\\" and not is_escaped
            elif char in _OUTSIDE_STRINGS:
                is_in_string, depth = char == '"', depth + (char in "{[") - (char in "}]")
            else:
                break
            cursor.at += 1
            if self._is_in_call:
                self._send_arguments(cursor.take())
            elif name and cursor.at - start > held_chars:
                self._begin_call(name)
                self._send_arguments(cursor.take()[start:])
            if depth == 0:
                if self._is_in_call:
                    return ""
                _parse(arguments := cursor.text[start : cursor.at])
                return arguments
        raise _NotACallError

    def _string(self) -> Reading[str]:
        cursor = self._cursor
        yield from self._expect('"')
        start = cursor.at - 1
        while (char := (yield from cursor.peek())) not in ("", "\n"):
            cursor.at += 1
            if char == '"':
                return str(_parse(cursor.text[start : cursor.at]))
            if char == "\\" and (yield from cursor.peek()):
                cursor.at += 1
        raise _NotACallError

    def _punctuation(self, mark: str) -> Reading[bool]:
        yield from self._cursor.span()
        return (yield from self._cursor.accept(mark))

    def _expect(self, mark: str) -> Reading[None]:
        if not (yield from self._punctuation(mark)):
            raise _NotACallError

    def _known(self, name: str | None) -> str:
        if name is None or name not in self._layout.tool_names:
            raise _NotACallError
        return name

    def _begin_call(self, name: str) -> None:
        self._is_in_call = True
        self._call_count += 1
        if self._is_wanted:
            self._calls.append(CallDelta(self._call_count - 1, self._format.new_id(), name, ""))

    def _send_arguments(self, text: str) -> None:
        if text and self._is_wanted:
            if not self._calls:
                self._calls.append(CallDelta(self._call_count - 1, None, None, ""))
            self._calls[-1].arguments += text

    def _end_call(self, name: str, unsent_arguments: str) -> None:
        if not self._is_in_call:
            self._begin_call(name)
        self._send_arguments(unsent_arguments)
        self._is_in_call = False
        self._cursor.take()

    @property
    def _is_wanted(self) -> bool:
        return self._layout.parallel_calls or self._call_count == 1


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise _NotACallError from None
