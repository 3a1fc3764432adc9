"""What each route takes and gives."""

from dataclasses import dataclass

from pydantic import BaseModel

from lockstep.cluster.ingress.apis.anthropic.request import CountTokensFields, MessagesFields
from lockstep.cluster.ingress.apis.openai.chat import ChatFields
from lockstep.cluster.ingress.apis.openai.completions import CompletionFields
from lockstep.cluster.ingress.apis.responses.request import ResponsesFields
from lockstep.cluster.ingress.apis.tokenizing import DetokenizeFields, TokenizeChatFields, TokenizePromptFields
from lockstep.cluster.ingress.http.openapi import block_replies as blocks
from lockstep.cluster.ingress.http.openapi import chat_replies as chat
from lockstep.cluster.ingress.http.openapi import plain_replies as plain

ERRORS = {
    400: "The request is not valid, or does not fit the context. `param` names the field.",
    401: "The API key is missing or wrong.",
    404: "That model is not served here.",
    412: "`x-lockstep-fingerprint` names other weights or settings.",
    413: "The body is too large.",
    429: "Too many sequences are waiting. See `Retry-After`.",
    500: "The request broke the model, or met a bug.",
    503: "No group can serve now.",
}
_READING = (400, 404, 413)
_GENERATING = (*_READING, 412, 429, 500, 503)


@dataclass(frozen=True)
class Operation:
    id: str
    path: str
    summary: str
    reply: type[BaseModel] | None
    """None for plain text."""
    bodies: tuple[type[BaseModel], ...] = ()
    """The forms of a POST's body. A GET has none."""
    event: type[BaseModel] | None = None
    errors: tuple[int, ...] = ()
    alias: str | None = None

    @property
    def method(self) -> str:
        return "post" if self.bodies else "get"


OPERATIONS = (
    Operation(
        "chat",
        "/v1/chat/completions",
        "Answer a conversation",
        chat.ChatCompletion,
        (ChatFields,),
        chat.ChatCompletionChunk,
        _GENERATING,
        alias="/chat/completions",
    ),
    Operation(
        "complete",
        "/v1/completions",
        "Continue or score prompts",
        chat.Completion,
        (CompletionFields,),
        chat.Completion,
        _GENERATING,
        alias="/completions",
    ),
    Operation(
        "create_response",
        "/v1/responses",
        "OpenAI's Responses API, without stored state",
        blocks.Response,
        (ResponsesFields,),
        blocks.ResponseEvent,
        _GENERATING,
    ),
    Operation(
        "create_message",
        "/v1/messages",
        "Anthropic's Messages API",
        blocks.Message,
        (MessagesFields,),
        blocks.MessageEvent,
        _GENERATING,
    ),
    Operation(
        "count_tokens",
        "/v1/messages/count_tokens",
        "Count the prompt that a message request makes",
        plain.TokenCount,
        (CountTokensFields,),
        errors=_READING,
    ),
    Operation(
        "tokenize",
        "/tokenize",
        "Turn a prompt or a conversation into token ids",
        plain.Tokens,
        (TokenizePromptFields, TokenizeChatFields),
        errors=_READING,
    ),
    Operation(
        "detokenize", "/detokenize", "Turn token ids into text", plain.Detokenized, (DetokenizeFields,), errors=_READING
    ),
    Operation("list_models", "/v1/models", "The served names", plain.ModelList),
    Operation("get_model", "/v1/models/{name}", "One served name", plain.ModelCard, errors=(404,)),
    Operation("health", "/health", "Whether a group is serving, loading or recovering", plain.Health, errors=(503,)),
    Operation("ready", "/ready", "Whether a new request would be taken", plain.Health, errors=(503,)),
    Operation("version", "/version", "The server's version", plain.Version),
    Operation("cluster", "/cluster", "Groups, ranks and KV blocks", plain.Cluster),
    Operation("metrics", "/metrics", "Every group's metrics, for Prometheus", None),
    Operation("stats", "/stats", "The same figures, for the status page", plain.Stats),
)
