"""The shapes of the replies of the Responses and Messages APIs."""

from typing import Any, Literal

from lockstep.cluster.ingress.http.openapi.chat_replies import CachedTokens, ChosenToken, ReasoningTokens
from lockstep.cluster.ingress.http.openapi.plain_replies import ErrorDetail, Shape


class OutputText(Shape):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[ChosenToken]


class ReasoningText(Shape):
    type: Literal["reasoning_text"]
    text: str


class _OutputItem(Shape):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(_OutputItem):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str


class InputTokensDetails(CachedTokens):
    cache_write_tokens: Literal[0]


class ResponseUsage(Shape):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class IncompleteDetails(Shape):
    reason: Literal["max_output_tokens"]


class ResponseError(Shape):
    code: str
    message: str


class Response(Shape):
    """The fields from `instructions` on repeat the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[OutputReasoning | OutputMessage | OutputFunctionCall]
    usage: ResponseUsage | None
    incomplete_details: IncompleteDetails | None
    error: ResponseError | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: dict[str, Any]
    store: Literal[False]
    temperature: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_logprobs: int
    top_p: float
    truncation: Literal["disabled"]


class ResponseEvent(Shape):
    """Which other fields an event has depends on its type, as in OpenAI's API."""

    type: Literal[
        "response.created",
        "response.in_progress",
        "response.output_item.added",
        "response.content_part.added",
        "response.reasoning_text.delta",
        "response.reasoning_text.done",
        "response.output_text.delta",
        "response.output_text.done",
        "response.function_call_arguments.delta",
        "response.function_call_arguments.done",
        "response.content_part.done",
        "response.output_item.done",
        "response.completed",
        "response.incomplete",
        "response.failed",
        "error",
    ]
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: OutputReasoning | OutputMessage | OutputFunctionCall | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: ReasoningText | OutputText | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: list[ChosenToken] | None = None
    name: str | None = None
    arguments: str | None = None
    code: str | None = None
    message: str | None = None
    param: str | None = None
    error: ErrorDetail | None = None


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


class MessageUsage(Shape):
    input_tokens: int
    """Those that were not read from the cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int


class MessageStop(Shape):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class Message(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Thinking | Text | ToolUse]
    usage: MessageUsage


class BlockDelta(Shape):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None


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
    message: Message | None = None
    index: int | None = None
    content_block: Thinking | Text | ToolUse | None = None
    delta: BlockDelta | MessageStop | None = None
    usage: MessageUsage | None = None
    error: ErrorDetail | None = None
