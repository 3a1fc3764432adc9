"""The HTTP routes."""

import asyncio
import importlib.metadata
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from cluster.ingress.auth import RequireApiKey
from cluster.ingress.body import JsonReader, read_body
from cluster.ingress.config import IngressConfig
from cluster.ingress.errors import ApiError
from cluster.ingress.generation import Generation
from cluster.ingress.intake import Intake
from cluster.ingress.monitoring import PAGE_FILES, add_monitoring_routes
from cluster.ingress.openai import chat, completions
from cluster.ingress.openai.reply import Json, Reply
from cluster.ingress.openai.responses import GeneratedResponse, error_response, json_response
from cluster.ingress.request_log import Record, RequestLog
from cluster.router.interface import TokenSource

_LARGE_BODY_BYTES = 256 * 1024


def create_app(config: IngressConfig, source: TokenSource, *, proxy_sends_id: bool = False) -> FastAPI:
    """Load the tokenizer, which blocks for seconds the first time that it is seen, and build the app.

    Serve gives each request an `x-request-id` and adds it to the response. `proxy_sends_id` avoids a second.
    """
    app = FastAPI(title="Lockstep", version=_version(), openapi_url=None, redirect_slashes=False)
    _add_model_routes(app, config, source)
    _add_status_routes(app, source)
    add_monitoring_routes(app, config, source)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    if config.api_keys:
        open_paths = {"/health", "/ready", *PAGE_FILES, *(["/metrics"] if config.public_metrics else [])}
        app.add_middleware(RequireApiKey, keys=config.api_keys, open_paths=open_paths)
    app.add_middleware(
        RequestLog, courier=source.courier, writes_lines=config.log_requests, proxy_sends_id=proxy_sends_id
    )
    return app


def _add_model_routes(app: FastAPI, config: IngressConfig, source: TokenSource) -> None:
    intake = Intake(config)
    # Large requests take turns, which bounds their memory and leaves the other threads to small ones.
    large_lane = ThreadPoolExecutor(1, thread_name_prefix="large-requests")

    async def generate(request: Request, prepare: Callable[[Json, Intake, int], Reply]) -> Response:
        body = await read_body(request, config.max_body_bytes)
        reader, max_model_len = JsonReader(config.max_json_depth, config.max_json_items), source.max_model_len
        reply = await asyncio.get_running_loop().run_in_executor(
            large_lane if len(body) > _LARGE_BODY_BYTES else None,
            lambda: prepare(reader.parse_object(body), intake, max_model_len),
        )
        record = Record.of(request.scope)
        record.id, record.generation = reply.job.id, Generation(reply.job, intake.tokenizer, source, record.arrived)
        return GeneratedResponse(record.generation, reply, config.keep_alive_s)

    @app.post("/v1/completions")
    @app.post("/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, completions.prepare)

    @app.post("/v1/chat/completions")
    @app.post("/chat/completions")
    async def complete_chat(request: Request) -> Response:
        return await generate(request, chat.prepare)

    created = int(time.time())

    def model_card(name: str) -> Json:
        card = {"id": name, "object": "model", "created": created, "owned_by": "lockstep"}
        return card | {"max_model_len": source.max_model_len}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [*map(model_card, config.served_model_names)]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        intake.check_model(name)
        return json_response(model_card(name or config.served_model_names[0]))


def _add_status_routes(app: FastAPI, source: TokenSource) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not source.healthy:
            raise ApiError("No group is serving, loading or recovering.", status=503, code="unavailable")
        return json_response({"status": "ok"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if not source.ready:
            raise ApiError("No group can take a request now. Try again.", status=503, code="unavailable")
        return json_response({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": app.version})

    @app.get("/cluster")
    async def cluster() -> Response:
        return json_response(source.describe())


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}."
        response = error_response(ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ApiError):
        return error_response(error)
    # The answer to a bug is sent from outside all middleware.
    response = error_response(ApiError.internal())
    response.raw_headers += Record.of(request.scope).headers
    return response


def _version() -> str:
    try:
        return importlib.metadata.version("lockstep-serve")
    except importlib.metadata.PackageNotFoundError:
        return "0+source"  # A checkout that was never installed has no version.
