"""The routes that use the model or its tokenizer."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response

from lockstep.cluster.ingress.apis import tokenizing
from lockstep.cluster.ingress.apis.anthropic import reply as messages
from lockstep.cluster.ingress.apis.openai import chat, completions
from lockstep.cluster.ingress.apis.openai.chunks import ChunkFormatter
from lockstep.cluster.ingress.apis.openai.reply import Reply
from lockstep.cluster.ingress.apis.responses import reply as responses
from lockstep.cluster.ingress.fingerprint import require_fingerprint
from lockstep.cluster.ingress.grammar.checker import for_tenant
from lockstep.cluster.ingress.http.auth import tenant_of
from lockstep.cluster.ingress.http.request_log import Record
from lockstep.cluster.ingress.http.sending import GeneratedResponse, json_response
from lockstep.cluster.ingress.inputs.body import JsonReader, most_numbers, read_body
from lockstep.cluster.ingress.inputs.preparer import Preparer
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.cluster.ingress.outputs.formatter import Json, ResponseFormatter
from lockstep.cluster.ingress.outputs.generation import Generation
from lockstep.cluster.router.interface import TokenSource

T = TypeVar("T")
Translate = Callable[[Json, InputProcessor, int], T]
"""From a request's JSON and the context's length. It runs on a thread."""


def _in_chunks(prepare: Translate[Reply]) -> Translate[ResponseFormatter]:
    return lambda data, intake, max_model_len: ChunkFormatter(prepare(data, intake, max_model_len))


_GENERATING: dict[str, Translate[ResponseFormatter]] = {
    "/v1/completions": _in_chunks(completions.prepare),
    "/completions": _in_chunks(completions.prepare),
    "/v1/chat/completions": _in_chunks(chat.prepare),
    "/chat/completions": _in_chunks(chat.prepare),
    "/v1/responses": responses.prepare,
    "/v1/messages": messages.prepare,
}
_COUNTING: dict[str, Translate[Json]] = {
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokenizing.tokenize,
    "/detokenize": tokenizing.detokenize,
}
MAX_TOKENIZED_BYTES = 8 * 2**20
"""No context bounds the text of a request that only counts, and tokenizing takes many times the text's memory."""


def add_model_routes(app: FastAPI, preparer: Preparer, source: TokenSource) -> None:
    intake, config = preparer.intake, preparer.intake.config

    async def read(request: Request, translate: Translate[T], max_bytes: int = config.max_body_bytes) -> T:
        body, max_model_len = await read_body(request, max_bytes), source.max_model_len

        def work() -> T:
            reader = JsonReader(config.max_json_depth, config.max_json_items, most_numbers(config, max_model_len))
            return translate(reader.parse_object(body), intake, max_model_len)

        return await preparer.run(len(body), partial(for_tenant, tenant_of(request.scope), work))

    def generating(translate: Translate[ResponseFormatter]) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            require_fingerprint(request.headers, config.fingerprint)
            wording, record = await read(request, translate), Record.of(request.scope)
            record.id = wording.job.id
            tenant = tenant_of(request.scope)
            record.generation = Generation(wording.job, intake.tokenizer, source, record.arrived, tenant)
            return GeneratedResponse(record.generation, wording, config.keep_alive_s)

        return generate

    def counting(translate: Translate[Json]) -> Callable[[Request], Awaitable[Response]]:
        async def count(request: Request) -> Response:
            max_bytes = min(config.max_body_bytes, MAX_TOKENIZED_BYTES)
            return await read(request, lambda *given: json_response(translate(*given)), max_bytes)

        return count

    for path, answer in _COUNTING.items():
        app.post(path)(counting(answer))
    for path, prepare in _GENERATING.items():
        app.post(path)(generating(prepare))
    _add_model_cards(app, intake, source)


def _add_model_cards(app: FastAPI, intake: InputProcessor, source: TokenSource) -> None:
    names, created = intake.config.served_model_names, int(time.time())

    def model_card(name: str) -> Json:
        card = {"id": name, "object": "model", "created": created, "owned_by": "lockstep"}
        return card | {"max_model_len": source.max_model_len, "fingerprint": intake.config.fingerprint}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [*map(model_card, names)]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        intake.check_model(name)
        return json_response(model_card(name or names[0]))
