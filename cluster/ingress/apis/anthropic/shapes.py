"""The types of the replies of the Messages API."""

from typing import Any, Literal, NotRequired

from lockstep.cluster.ingress.apis.error_shapes import ErrorDetail
from lockstep.cluster.ingress.outputs.formatter import Shape


class Text(Shape):
    type: Literal["text"]
    text: str


class Thinking(Shape):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = Thinking | Text | ToolUse


class MessageUsage(Shape):
    input_tokens: int
    """Those that were not read from the cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int


class MessageStop(Shape):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class MessageReply(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class BlockDelta(Shape):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    partial_json: NotRequired[str]


class MessageEvent(Shape):
    """Which other fields an event has depends on its type, as in Anthropic's API."""

    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
        "error",
    ]
    message: NotRequired[MessageReply]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[BlockDelta | MessageStop]
    usage: NotRequired[MessageUsage]
    error: NotRequired[ErrorDetail]


class TokenCount(Shape):
    input_tokens: int
