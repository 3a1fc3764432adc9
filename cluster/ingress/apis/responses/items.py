"""The items of a request's `input`, each as the message that it is a part of."""

from typing import Annotated, Literal

from pydantic import Field, Tag

from lockstep.cluster.ingress.apis.turns import by_type, or_string
from lockstep.cluster.ingress.conversation import Call, Message
from lockstep.cluster.ingress.options import Checked


def flat_name(namespace: str | None, name: str) -> str:
    """Return a function's name as the model sees it. Chat templates know nothing of namespaces."""
    return f"{namespace}__{name}" if namespace else name


class ItemText(Checked):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_Texts = Annotated[list[ItemText], Field(fail_fast=True), or_string(list[ItemText], "text", type="input_text")]


def _joined(parts: list[ItemText]) -> str:
    return "\n".join(part.text for part in parts)


class MessageItem(Checked):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts

    def message(self) -> Message:
        return Message(self.role, _joined(self.content))


class ReasoningItem(Checked):
    type: Literal["reasoning"]
    content: _Texts = Field([])
    summary: _Texts = Field([])

    def message(self) -> Message:
        return Message("assistant", reasoning=_joined(self.content or self.summary))


class FunctionCallItem(Checked):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str = ""

    def message(self) -> Message:
        return Message("assistant", calls=[Call(self.call_id, flat_name(self.namespace, self.name), self.arguments)])


class FunctionOutputItem(Checked):
    type: Literal["function_call_output"]
    call_id: str
    output: _Texts

    def message(self) -> Message:
        return Message("tool", _joined(self.output), call_id=self.call_id)


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")],
    by_type(
        "Send whole items of the types message, reasoning, function_call and function_call_output: "
        "this server stores nothing to refer to, and hosts no tools",
        default="message",
    ),
]
