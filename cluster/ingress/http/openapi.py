"""The OpenAPI document, which FastAPI derives from the classes that check requests and the types of the replies."""

from collections.abc import Callable, Collection
from typing import Annotated, Any

from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse

from lockstep.cluster.ingress.apis.error_shapes import AnthropicError, OpenAIError, is_anthropic_route
from lockstep.cluster.ingress.http.operations import ERRORS, OPERATIONS, Operation
from lockstep.cluster.ingress.outputs.formatter import Json

_DESCRIPTION = (
    "In a request, a null is an absent field. Unknown fields are ignored, but a known one that is not supported "
    "gets a 400. With `stream`, the reply is server-sent events, and a failure after the first of them is an event too."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_EVENT = "2XX"
"""FastAPI describes only types that have a status, so that of a stream's events gets this one until it is moved."""


def describe_api(version: str, url: str, open_paths: Collection[str] | None) -> Json:
    """`open_paths` are those that need no key, on a server that has keys.

    The routes that serve take a body as bytes, to limit it and to parse it on a thread. So these are declared apart.
    """
    app = FastAPI(title="Lockstep", version=version, description=_DESCRIPTION, servers=[{"url": url}])
    for operation in OPERATIONS:
        _declare(app, operation, needs_key=open_paths is not None and operation.path not in open_paths)
    document = app.openapi()
    document["components"]["securitySchemes"] = {} if open_paths is None else _KEYS
    for name in ("HTTPValidationError", "ValidationError"):  # Those of FastAPI's own 422, which is never sent.
        del document["components"]["schemas"][name]
    for responses in (one["responses"] for methods in document["paths"].values() for one in methods.values()):
        responses.pop("422", None)
        if event := responses.pop(_EVENT, None):
            # OpenAPI 3.1 has no way to describe each event of a stream.
            schema = event["content"]["application/json"]["schema"]
            responses["200"]["content"]["text/event-stream"] = {"x-event-schema": schema}
    return document


def _declare(app: FastAPI, operation: Operation, *, needs_key: bool) -> None:
    error = AnthropicError if is_anthropic_route(operation.path) else OpenAIError
    statuses = sorted((*operation.errors, 401) if needs_key else operation.errors)
    # A route that answers in text still gives its errors as JSON, and both types are described by other routes.
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{error.__name__}"}}}
    responses: dict[int | str, Json] = {
        status: {"description": ERRORS[status], **({"model": error} if operation.reply else {"content": content})}
        for status in statuses
    }
    for path in operation.paths:
        app.add_api_route(
            path,
            _signature_of(operation),
            methods=[operation.method],
            operation_id=operation.id if path == operation.path else f"{operation.id}_without_v1",
            summary=operation.summary,
            response_model=operation.reply,
            response_class=JSONResponse if operation.reply else PlainTextResponse,
            responses=responses | ({_EVENT: {"model": operation.event}} if operation.event else {}),
            openapi_extra={"security": [{name: []} for name in _KEYS] if needs_key else []},
        )


def _signature_of(operation: Operation) -> Callable[..., Any]:
    def with_body(body: Annotated[operation.body, Body()]) -> None: ...  # type: ignore[name-defined]
    def with_name(name: str) -> None: ...
    def plain() -> None: ...

    return with_body if operation.body else with_name if "{name}" in operation.path else plain
