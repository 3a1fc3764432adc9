"""Reading the protocols that send a conversation as a flat list of blocks."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from pydantic import BeforeValidator, Discriminator

from lockstep.cluster.ingress.conversation import Message


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """Make one message of neighbours with one speaker: many templates insist that speakers alternate."""
    turns = []
    for role, run in groupby(messages, lambda message: "system" if message.role == "developer" else message.role):
        parts = list(run)
        if role == "tool":
            turns += parts
            continue
        content = "\n".join(part.content for part in parts if part.content)
        reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
        calls = [call for part in parts for call in part.calls]
        turns.append(Message(parts[0].role, content, reasoning=reasoning or None, calls=calls))
    return turns


def or_string(listed: object, key: str, **rest: str) -> BeforeValidator:
    """Let a string stand for a list of one object, which has it under `key`. `listed` is the list's type."""
    either: Any = listed
    return BeforeValidator(
        lambda value: [{key: value, **rest}] if isinstance(value, str) else value, json_schema_input_type=str | either
    )


def by_type(otherwise: str, *, default: str | None = None, of_string: str | None = None) -> Discriminator:
    """Choose among tagged objects by their `type`, and say `otherwise` of a value that matches none."""

    def tag(value: Any) -> str | None:
        if isinstance(value, str):
            return of_string
        kind = (value.get("type") or default) if isinstance(value, dict) else getattr(value, "type", None)
        return kind if isinstance(kind, str) else None

    return Discriminator(tag, custom_error_type="unsupported_type", custom_error_message=otherwise)
