"""Calls whose arguments are JSON: reading them, forcing them and writing them."""

import json
from typing import Any

from lockstep.cluster.ingress.formats.base import ReplySpec, WrittenCall, to_json
from lockstep.cluster.ingress.formats.builder import ReplyBuilder
from lockstep.cluster.ingress.formats.inline import SPACE, NotACallError
from lockstep.cluster.ingress.grammar.lark import Lark
from lockstep.cluster.ingress.grammar.parts import arguments_part, literal
from lockstep.cluster.text.cursor import Cursor, Reading

HELD_ARGUMENT_CHARS = 256
"""A call that no grammar guarantees is held until it proves whole, or until its arguments are this long."""

_OUTSIDE_STRINGS = frozenset('{}[]:,"0123456789+-.eEtruefalsenull' + SPACE)


def write_object(call: WrittenCall, arguments_key: str = "arguments") -> str:
    name, arguments = call
    return to_json({"name": name, arguments_key: arguments})


def object_grammar(spec: ReplySpec, lark: Lark, arguments_key: str = "arguments", *, is_bare: bool = False) -> str:
    """Return the expression of one call to any of the tools, as `write_object` writes it."""
    each = []
    for name, tool in spec.tools.items():
        # The lexer never backs up, so a bare call is cut into the same lexemes as a JSON answer that starts alike.
        head = ["{", '"name"', ":", " ", literal(name), ",", " ", literal(arguments_key), ":", " "]
        lexemes = head if is_bare else ["".join(head)]
        each.append(" ".join([*map(literal, lexemes), lark.include(arguments_part(tool)), literal("}")]))
    return lark.rule("call", " | ".join(each))


class JsonCallReader:
    """Its methods raise `NotACallError` at text that is malformed, or that names no tool of the request."""

    def __init__(self, spec: ReplySpec, cursor: Cursor, reply: ReplyBuilder) -> None:
        self._spec, self._cursor, self._reply = spec, cursor, reply

    def object_call(self) -> Reading[None]:
        """Read `{"name": ..., "arguments": {...}}`, with its keys in any order."""
        name, arguments = None, None
        yield from self._expect("{")
        while True:
            key = yield from self._string()
            yield from self._expect(":")
            if key == "name" and name is None:
                name = self.known((yield from self._string()))
            elif key in ("arguments", "parameters") and arguments is None:
                arguments = yield from self._arguments(name)
            elif key in ("id", "type"):
                yield from self._string()
            else:
                raise NotACallError
            if not (yield from self.punctuation(",")):
                break
        if not (yield from self._cursor.accept("}")) and not self._reply.is_in_call:
            raise NotACallError
        self._end_call(self.known(name), "{}" if arguments is None else arguments)

    def named_call(self, name: str) -> Reading[None]:
        """Read the arguments of a call whose name has been read."""
        self._end_call(name, (yield from self._arguments(name)))

    def punctuation(self, mark: str) -> Reading[bool]:
        yield from self._cursor.span()
        return (yield from self._cursor.accept(mark))

    def known(self, name: str | None) -> str:
        if name is None or name not in self._spec.tools:
            raise NotACallError
        return name

    def _arguments(self, name: str | None) -> Reading[str]:
        """Read a JSON object, and return as much of it as has not been sent."""
        cursor = self._cursor
        yield from cursor.span()
        if (yield from cursor.peek()) != "{":
            raise NotACallError
        held_chars = 0 if self._spec.must_call else HELD_ARGUMENT_CHARS
        start, depth, is_in_string, is_escaped = cursor.at, 0, False, False
        while char := (yield from cursor.peek()):
            if is_in_string:
                is_in_string, is_escaped = is_escaped or char != '"', char == "\\" and not is_escaped
            elif char in _OUTSIDE_STRINGS:
                is_in_string, depth = char == '"', depth + (char in "{[") - (char in "}]")
            else:
                break
            cursor.at += 1
            if self._reply.is_in_call:
                self._reply.add_arguments(cursor.take())
            elif name and cursor.at - start > held_chars:
                self._reply.begin_call(name)
                self._reply.add_arguments(cursor.take()[start:])
            if depth == 0:
                if self._reply.is_in_call:
                    return ""
                _parse(arguments := cursor.text[start : cursor.at])
                return arguments
        raise NotACallError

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
        raise NotACallError

    def _expect(self, mark: str) -> Reading[None]:
        if not (yield from self.punctuation(mark)):
            raise NotACallError

    def _end_call(self, name: str, unsent_arguments: str) -> None:
        if not self._reply.is_in_call:
            self._reply.begin_call(name)
        self._reply.add_arguments(unsent_arguments)
        self._reply.end_call()
        self._cursor.take()


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise NotACallError from None
