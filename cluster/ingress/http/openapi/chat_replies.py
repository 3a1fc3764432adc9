"""The shapes of the replies to completions and chat."""

from typing import Literal

from lockstep.cluster.ingress.http.openapi.plain_replies import Shape
from lockstep.cluster.ingress.job import Finish


class CachedTokens(Shape):
    cached_tokens: int


class ReasoningTokens(Shape):
    reasoning_tokens: int


class CompletionUsage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | None = None


class RankedToken(Shape):
    logprob: float
    rank: int | None
    decoded_token: str


class _Envelope(Shape):
    id: str
    created: int
    model: str
    usage: CompletionUsage | None = None
    """In a whole reply, and in a stream as `stream_options` asks."""


class _Choice(Shape):
    index: int
    finish_reason: Finish | None
    stop_reason: str | int | None = None
    """The request's own stop string or stop token, if one ended the choice."""
    token_ids: list[int] | None = None


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedToken] | None] | None = None


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TokenLogprob(Shape):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(Shape):
    content: list[ChosenToken]


class CalledFunction(Shape):
    name: str | None = None
    arguments: str


class ReplyToolCall(Shape):
    """In a stream, only a call's first piece has `id`, `type` and the function's `name`."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class AssistantMessage(Shape):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The same as `reasoning`."""
    tool_calls: list[ReplyToolCall] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class _ChatEnvelope(_Envelope):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedToken] | None] | None = None


class ChatCompletion(_ChatEnvelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(_ChatEnvelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
