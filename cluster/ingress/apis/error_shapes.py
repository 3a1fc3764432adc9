"""An `ApiError` as each family of clients reads it."""

from typing import Literal

from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.outputs.formatter import Shape

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ErrorDetail(Shape):
    message: str
    type: str
    param: str | None
    """The field at fault."""
    code: str | None


class OpenAIError(Shape):
    error: ErrorDetail


class AnthropicError(OpenAIError):
    type: Literal["error"]


def is_anthropic_route(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def openai_error(error: ApiError) -> OpenAIError:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> AnthropicError:
    """`param` and `code` are OpenAI's. Anthropic's clients pass over them, and other callers can read any route's."""
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": openai_error(error)["error"] | {"type": kind}}
