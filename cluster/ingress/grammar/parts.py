"""The grammars of what a request constrains: its answer, and the arguments of its tools."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

import llguidance

from lockstep.cluster.ingress.conversation import Constraint, Tool
from lockstep.cluster.ingress.errors import ApiError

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


def too_large(field: str) -> ApiError:
    return ApiError(f"`{field}` makes a grammar of over {MAX_GRAMMAR_CHARS} characters. Shorten it.", param=field)


def answer_part(constraint: Constraint) -> Part:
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
        definition = {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}"}
    elif kind == "grammar":
        definition = {"lark_or_gbnf": value}
    else:
        definition = json_definition({"type": "object"} if kind == "json_object" else value, is_exact=True)
    return Part(definition, field, f"`{field}`")


def arguments_part(tool: Tool) -> Part:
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
    return Part(json_definition(schema, is_exact=tool.strict), "tools", subject)


def json_definition(schema: Any, *, is_exact: bool) -> dict[str, Any]:
    """A keyword that cannot be enforced is an error if `is_exact`, and is otherwise passed over."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not is_exact, "coerce_one_of": not is_exact}
    schema = {} if schema is True else schema
    return {"json_schema": schema | {"x-guidance": options} if isinstance(schema, dict) else schema}


def literal(text: str) -> str:
    """Return `text` as a string of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
