"""Mistral's two ways to write calls. A reply may use either, and a grammar forces the one that the template has."""

import hashlib
import re
import secrets

from lockstep.cluster.ingress.formats.base import ReplySpec, WrittenCall, to_json
from lockstep.cluster.ingress.formats.builder import ReplyBuilder
from lockstep.cluster.ingress.formats.inline import InlineFormat, one_or_more
from lockstep.cluster.ingress.formats.json_calls import JsonCallReader, object_grammar, write_object
from lockstep.cluster.ingress.grammar.lark import Lark
from lockstep.cluster.ingress.grammar.parts import arguments_part, literal
from lockstep.cluster.text.cursor import Cursor, Reading

_CALL_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[^\[{\n]*")
_ID_CHARS = 9
"""The templates insist on ids of this many letters and digits."""


class _Mistral(InlineFormat):
    name = "mistral"
    opener = "[TOOL_CALLS]"
    inner_markers = (_CALL_ID, _ARGUMENTS)

    def read_calls(self, spec: ReplySpec, cursor: Cursor, reply: ReplyBuilder) -> Reading[None]:
        reader = JsonCallReader(spec, cursor, reply)
        if (yield from cursor.accept("[")):
            yield from reader.object_call()
            while (yield from reader.punctuation(",")):
                yield from reader.object_call()
            yield from cursor.accept("]")
            return
        name = reader.known((yield from cursor.span(_NAME)).strip())
        if (yield from cursor.accept(_CALL_ID)):
            yield from cursor.span(_NAME)
        yield from cursor.accept(_ARGUMENTS)
        yield from reader.named_call(name)

    def new_call_id(self) -> str:
        return secrets.token_hex(_ID_CHARS)[:_ID_CHARS]

    def fit_call_id(self, given: str | None) -> str | None:
        if re.fullmatch(rf"[a-zA-Z0-9]{{{_ID_CHARS}}}", given or ""):
            return given
        return hashlib.sha256((given or "").encode()).hexdigest()[:_ID_CHARS]


class ListedCalls(_Mistral):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`"""

    def matches(self, template: str) -> bool:
        return self.opener in template

    def calls_grammar(self, spec: ReplySpec, lark: Lark) -> str:
        calls = one_or_more(spec, object_grammar(spec, lark), '", "')
        return rf'/ ?\[/ {calls} "]"'

    def write_calls(self, calls: list[WrittenCall]) -> str:
        return f"{self.opener}[{', '.join(map(write_object, calls))}]"


class NamedCalls(_Mistral):
    """`[TOOL_CALLS]NAME[ARGS]{...}`, once for each call."""

    def matches(self, template: str) -> bool:
        return self.opener in template and _ARGUMENTS in template

    def calls_grammar(self, spec: ReplySpec, lark: Lark) -> str:
        each = [
            f"{literal(name)} {lark.marker(_ARGUMENTS)} {lark.include(arguments_part(tool))}"
            for name, tool in spec.tools.items()
        ]
        return one_or_more(spec, lark.rule("call", " | ".join(each)), lark.marker(self.opener))

    def write_calls(self, calls: list[WrittenCall]) -> str:
        return "".join(f"{self.opener}{name}{_ARGUMENTS}{to_json(arguments)}" for name, arguments in calls)
