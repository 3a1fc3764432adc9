"""The ways in which models write a tool call, and the layout that one reply may have."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, Literal

THINK, END_THINK = "<think>", "</think>"
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    opener: str
    closer: str = ""
    separator: str = ""
    """Stands between calls."""
    shape: Literal["object", "list", "named"] = "object"
    """What follows the opener: `{"name": ..., "arguments": ...}`, a list of those, or `NAME[ARGS]{...}`."""
    arguments_key: str = "arguments"
    is_bare: bool = False
    """Whether a reply that starts with a call needs no opener."""
    id_chars: int | None = None
    """The template insists on ids of this many letters and digits."""

    @property
    def markers(self) -> list[str]:
        """Any of these may be a special token."""
        inner = [] if self.shape == "object" else [CALL_ID, ARGUMENTS]
        return [marker for marker in (self.opener, self.closer, *inner) if marker]

    def new_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[: self.id_chars] if self.id_chars else f"call_{digits}"

    def fit_id(self, given: str | None) -> str | None:
        """Return an id that the template takes. A call and its result still agree."""
        if not self.id_chars or re.fullmatch(rf"[a-zA-Z0-9]{{{self.id_chars}}}", given or ""):
            return given
        return hashlib.sha256((given or "").encode()).hexdigest()[: self.id_chars]

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """Return calls, given by name and arguments, as the model would write them."""
        if self.shape == "named":
            return "".join(f"{self.opener}{name}{ARGUMENTS}{to_json(arguments)}" for name, arguments in calls)
        objects = [to_json({"name": name, self.arguments_key: arguments}) for name, arguments in calls]
        if self.shape == "list":
            return f"{self.opener}[{self.separator.join(objects)}]"
        return self.separator.join(one if self.is_bare else f"{self.opener}\n{one}\n{self.closer}" for one in objects)


HERMES = CallFormat(opener="<tool_call>", closer="</tool_call>", separator="\n")
LLAMA3_JSON = CallFormat(opener="<|python_tag|>", separator="; ", arguments_key="parameters", is_bare=True)
MISTRAL_LIST = CallFormat(opener="[TOOL_CALLS]", separator=", ", shape="list", id_chars=9)
MISTRAL_NAMED = CallFormat(opener="[TOOL_CALLS]", shape="named", id_chars=9)


def choose_format(parser: str, template: str) -> CallFormat | None:
    """Return the format of `--tool-call-parser`. For `auto` it is the template's, if that is one of ours."""
    mistral = MISTRAL_NAMED if ARGUMENTS in template else MISTRAL_LIST
    if parser != "auto":
        return {"hermes": HERMES, "llama3_json": LLAMA3_JSON, "mistral": mistral}[parser]
    if mistral.opener in template:
        return mistral
    if HERMES.opener in template:
        holds_xml = "<function=" in template or "<arg_key>" in template
        return None if holds_xml else HERMES
    return LLAMA3_JSON if "ipython" in template or LLAMA3_JSON.opener in template else None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a reply may hold beside plain text."""

    thinking: Literal["never", "maybe", "begun"] = "never"
    """It has `begun` if the prompt opened it."""
    format: CallFormat = HERMES
    tool_names: frozenset[str] = frozenset()
    """Those that may be called."""
    must_call: bool = False
    parallel_calls: bool = True

    @property
    def markers(self) -> list[str]:
        thinking = [] if self.thinking == "never" else [THINK, END_THINK]
        return thinking + (self.format.markers if self.tool_names else [])


def to_json(value: Any) -> str:
    # Unlike `dumps`, this lets other threads run while it works through a large value.
    return "".join(json.JSONEncoder(ensure_ascii=False).iterencode(value))
