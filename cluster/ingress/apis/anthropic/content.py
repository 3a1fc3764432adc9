"""The messages of a request, and their content blocks."""

from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from lockstep.cluster.ingress.apis.turns import by_type, or_string
from lockstep.cluster.ingress.conversation import Call, Message, Role
from lockstep.cluster.ingress.options import Checked


class TextBlock(Checked):
    type: Literal["text"]
    text: str

    def message(self, role: Role) -> Message:
        return Message(role, self.text)


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), or_string(list[TextBlock], "text", type="text")]


class ThinkingBlock(Checked):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    """A redacted block has none that another server could read."""

    def message(self, role: Role) -> Message:
        return Message("assistant", reasoning=self.thinking)


class ToolUseBlock(Checked):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})

    def message(self, role: Role) -> Message:
        return Message("assistant", calls=[Call(self.id, self.name, self.input)])


class ToolResultBlock(Checked):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks = Field([])
    is_error: bool = False

    def message(self, role: Role) -> Message:
        """Templates have no place for `is_error`, so the text says it."""
        text = "\n".join(block.text for block in self.content)
        return Message("tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id)


_Block = Annotated[
    Annotated[TextBlock, Tag("text")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ThinkingBlock, Tag("redacted_thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")],
    by_type("Only blocks of the types text, thinking, tool_use and tool_result are supported"),
]


class Turn(Checked):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), or_string(list[_Block], "text", type="text")]

    def messages(self) -> list[Message]:
        return [block.message(self.role) for block in self.content] or [Message(self.role)]
