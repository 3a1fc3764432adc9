"""Writes the grammar of a whole reply: its reasoning, then its answer or its tool calls."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance

from lockstep.cluster.ingress.conversation import Constraint, Tool
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.tools.formats import ARGUMENTS, END_THINK, THINK, Layout

MAX_GRAMMAR_CHARS = 2**20
_WHITESPACE = r" |\n[ \t]{0,24}"
"""All that may stand between two tokens of JSON. With no bound, a model can write blank lines for ever."""
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True)
class Part:
    """One of llguidance's grammars, and what to blame if it is wrong."""

    definition: dict[str, Any]
    field: str
    subject: str


def write_grammar(
    constraint: Constraint | None, layout: Layout, tools: Sequence[Tool], token_ids: Mapping[str, int]
) -> list[Part]:
    """Return the parts, the one that starts first, or none if the reply is free.

    `token_ids` has the markers that are tokens of their own.
    """
    answer = [_answer(constraint)] if constraint and not layout.must_call else []
    if not (answer or layout.must_call or any(tool.strict for tool in tools)):
        return []
    if not tools and layout.thinking == "never":
        return answer
    lark = _Lark(layout, tools, token_ids).write(has_answer=bool(answer))
    main = Part({"lark_grammar": lark}, "tools" if tools else answer[0].field, "the reply")
    return [main, *answer, *(_arguments(tool, nth) for nth, tool in enumerate(tools))]


def too_large(field: str) -> ApiError:
    return ApiError(f"`{field}` makes a grammar of over {MAX_GRAMMAR_CHARS} characters. Shorten it.", param=field)


def _answer(constraint: Constraint) -> Part:
    kind, value, field = constraint.kind, constraint.value, constraint.field
    texts = value if kind == "choice" else [value] if kind == "regex" else []
    if sum(map(len, texts)) > MAX_GRAMMAR_CHARS:
        raise too_large(field)
    definition: dict[str, Any]
    if kind == "regex":
        definition = {"lark_grammar": f"start: /{llguidance.regex_to_lark(value, 'd') or '(?:)'}/"}
    elif kind == "choice":
        if not value:
            raise ApiError(f"`{field}` has no choices. Give at least one.", param=field)
        definition = {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, value))}"}
    elif kind == "grammar":
        definition = {"lark_or_gbnf": value}
    else:
        definition = _json({"type": "object"} if kind == "json_object" else value, is_exact=True)
    return Part({"name": "answer"} | definition, field, f"`{field}`")


def _arguments(tool: Tool, nth: int) -> Part:
    subject = f"the parameters of the tool {reprlib.repr(tool.name)}"
    # Typed clients write an empty `required` or `properties` as null.
    given = {keyword: value for keyword, value in (tool.parameters or {}).items() if value is not None}
    schema = {"type": "object"} | (given or {"properties": {}})
    if schema["type"] != "object":
        raise ApiError(f"The type of {subject} is {reprlib.repr(schema['type'])}. It must be object.", param="tools")
    declared, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(declared, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        # JSON Schema allows arguments that nobody declared, but the function behind a tool does not.
        schema |= {"additionalProperties": False}
    return Part({"name": f"arguments_{nth}"} | _json(schema, is_exact=tool.strict), "tools", subject)


def _json(schema: Any, *, is_exact: bool) -> dict[str, Any]:
    """A keyword that cannot be enforced is an error if `is_exact`, and is otherwise passed over."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not is_exact, "coerce_one_of": not is_exact}
    schema = {} if schema is True else schema
    return {"json_schema": schema | {"x-guidance": options} if isinstance(schema, dict) else schema}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class _Lark:
    """The rules around the answer and the arguments, which are grammars of their own."""

    def __init__(self, layout: Layout, tools: Sequence[Tool], token_ids: Mapping[str, int]) -> None:
        self._layout = layout
        self._format = layout.format
        self._tools = tools
        self._token_ids = token_ids
        self._rules: list[str] = []

    def write(self, *, has_answer: bool) -> str:
        reply = self._reply(has_answer) if self._tools else "@answer"
        return "\n".join([f"start: {self._thought()} reply", f"reply: {reply}", *self._rules])

    def _thought(self) -> str:
        if self._layout.thinking == "never":
            return ""
        rest = self._text_through(END_THINK, "thought") + r' "\n\n"'
        return rest if self._layout.thinking == "begun" else f"({self._marker(THINK)} {rest})?"

    def _reply(self, has_answer: bool) -> str:
        opener = self._marker(self._format.opener)
        self._rules += [f"call: {' | '.join(map(self._call, range(len(self._tools))))}", f"calls: {self._calls()}"]
        calls = f"{opener}? calls" if self._format.is_bare else f"{opener} calls"
        if self._layout.must_call:
            return calls
        if has_answer:
            return f"{calls} | @answer"
        after_text = f"{self._text_through(self._format.opener, 'prose')} calls"
        if self._format.is_bare:
            self._rules.append(r"UNBRACED: PROSE & /\s*[^{\s](?s:.*)/")
            return f"UNBRACED? | {calls}"
        return f"PROSE | {after_text}"

    def _calls(self) -> str:
        """Return what follows the first opener."""
        form, opener = self._format, self._marker(self._format.opener)
        if form.shape == "named":
            one, joint = "call", opener
        elif form.closer:
            one, joint = rf'"\n" call "\n" {self._marker(form.closer)}', f"{_literal(form.separator)} {opener}"
        else:
            one, joint = "call", _literal(form.separator)
        calls = f"{one} ({joint} {one})*" if self._layout.parallel_calls else one
        return rf'/ ?\[/ {calls} "]"' if form.shape == "list" else calls

    def _call(self, nth: int) -> str:
        name = self._tools[nth].name
        if self._format.shape == "named":
            return f"{_literal(name)} {self._marker(ARGUMENTS)} @arguments_{nth}"
        # The lexer never backs up, so these are cut as in JSON, which a bare call can share its start with.
        head = ["{", '"name"', ":", " ", _literal(name), ",", " ", _literal(self._format.arguments_key), ":", " "]
        pieces = head if self._format.is_bare else ["".join(head)]
        return f'{" ".join(map(_literal, pieces))} @arguments_{nth} "}}"'

    def _marker(self, marker: str) -> str:
        return f"<[{self._token_ids[marker]}]>" if marker in self._token_ids else _literal(marker)

    def _text_through(self, marker: str, name: str) -> str:
        """Return any text up to and with the first `marker`. `name`, in capitals, becomes text without it."""
        pattern = llguidance.regex_to_lark(re.escape(marker))
        self._rules.append(f"{name.upper()}: /(?s:.*)/ & ~/(?s:.*){pattern}(?s:.*)/")
        if marker in self._token_ids:
            return f"{name.upper()} {self._marker(marker)}"
        self._rules.append(f"{name}[lazy]: /(?s:.*){pattern}/")
        return name
