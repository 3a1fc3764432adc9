"""The methods of `lockstep.v1.Inference`: the key, the limits, the status and the log of each call.

gRPC cancels a call's task when its client goes away or its deadline passes, and that ends the generation.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from grpc import StatusCode

from lockstep.cluster.ingress.apis.openai import chat, completions
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.grammar.checker import for_tenant
from lockstep.cluster.ingress.grpc.peers import PeerCheck
from lockstep.cluster.ingress.grpc.replies import R, Replies
from lockstep.cluster.ingress.grpc.requests import chat_body, completion_body, measure
from lockstep.cluster.ingress.http.auth import ApiKeys
from lockstep.cluster.ingress.http.request_log import Record, clean_id, report
from lockstep.cluster.ingress.inputs.preparer import Preparer
from lockstep.cluster.ingress.job import Job
from lockstep.cluster.ingress.outputs.generation import Generation
from lockstep.cluster.router.interface import TokenSource
from lockstep.v1 import inference_pb2 as pb

logger = logging.getLogger("lockstep.ingress")

_CODE_OF_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}
_DETAILS_BYTES = 2048
"""Each may be sent as three, and a client drops trailers of over 8 KiB."""

Request = pb.GenerateRequest | pb.ChatRequest


class Context(Protocol):
    """What Serve's context has in common with grpcio's."""

    def invocation_metadata(self) -> Iterable[tuple[str, Any]]: ...
    def peer(self) -> str: ...
    def set_code(self, code: StatusCode) -> None: ...
    def set_details(self, details: str) -> None: ...


class Inference:
    """A method that fails sets the status on its context, and returns."""

    def __init__(self, preparer: Preparer, source: TokenSource) -> None:
        self._preparer, self._source = preparer, source
        self._config = preparer.intake.config
        self._keys = ApiKeys(self._config.api_keys) if self._config.api_keys else None
        self._peers = PeerCheck(self._config)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateReply:
        return await self._whole("Generate", pb.GenerateReply, request, context)

    def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> AsyncGenerator[pb.GenerateReply, None]:
        return self._stream("GenerateStream", pb.GenerateReply, request, context)

    async def Chat(self, request: pb.ChatRequest, context: Context) -> pb.ChatReply:
        return await self._whole("Chat", pb.ChatReply, request, context)

    def ChatStream(self, request: pb.ChatRequest, context: Context) -> AsyncGenerator[pb.ChatReply, None]:
        return self._stream("ChatStream", pb.ChatReply, request, context)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsReply:
        reply = pb.ListModelsReply()
        try:
            self._check_caller(context)
        except ApiError as error:
            _set_status(context, error)
        else:
            for name in self._config.served_model_names:
                reply.models.add(id=name, max_model_len=self._source.max_model_len)
        return reply

    async def _whole(self, method: str, kind: type[R], request: Request, context: Context) -> R:
        with self._call(method, context) as record:
            generation, replies = await self._admit(kind, request, context, record)
            with generation:
                deltas = await generation.read_all()
            if deltas[0].scores:
                # ResponseFormatter the logprobs of many long prompts takes seconds.
                return await asyncio.to_thread(replies.reply, deltas, generation.usage())
            return replies.reply(deltas, generation.usage())
        return kind()

    async def _stream(self, method: str, kind: type[R], request: Request, context: Context) -> AsyncGenerator[R, None]:
        with self._call(method, context) as record:
            generation, replies = await self._admit(kind, request, context, record)
            with generation:
                while not generation.is_finished:
                    deltas = [*filter(replies.shows, await generation.read())]
                    if deltas:
                        yield replies.reply(deltas, generation.usage() if generation.is_finished else None)

    @contextmanager
    def _call(self, method: str, context: Context) -> Iterator[Record]:
        """Turn a failure into the call's status. Calls are counted and logged with the status that HTTP would give."""
        record = Record(clean_id(_headers(context).get(b"x-request-id", b"")), proxy_sends_id=True)
        try:
            yield record
            record.status = 200
        except Exception as raised:
            error = raised if isinstance(raised, ApiError) else ApiError.internal()
            if error is not raised:
                logger.exception("request %s met a bug", record.id)
            record.status = error.status
            _set_status(context, error)
        finally:
            path = f"/lockstep.v1.Inference/{method}"
            report(record, path, self._source.courier, writes_lines=self._config.log_requests)

    async def _admit(
        self, kind: type[R], request: Request, context: Context, record: Record
    ) -> tuple[Generation, Replies[R]]:
        tenant = self._check_caller(context)
        size = measure(request, self._config, self._source.max_model_len)
        prepare = partial(self._job, request, self._source.max_model_len)
        job = await self._preparer.run(size, partial(for_tenant, tenant, prepare))
        tokenizer = self._preparer.intake.tokenizer
        record.id, record.generation = job.id, Generation(job, tokenizer, self._source, record.arrived, tenant)
        model = self._config.served_model_names[0]
        return record.generation, Replies(kind, job, model, tokenizer, request.return_token_ids)

    def _job(self, request: Request, max_model_len: int) -> Job:
        intake = self._preparer.intake
        if isinstance(request, pb.ChatRequest):
            return chat.prepare(chat_body(request, self._config, max_model_len), intake, max_model_len).job
        return completions.prepare(completion_body(request, self._config, max_model_len), intake, max_model_len).job

    def _check_caller(self, context: Context) -> str:
        """Return the tenant of the call's key, or "" on a server without keys."""
        self._peers.check(context.peer())
        return "" if self._keys is None else self._keys.check(_headers(context))


def _headers(context: Context) -> dict[bytes, bytes]:
    """Return the metadata as HTTP has it. Only that with a name in `-bin` is not text."""
    metadata = context.invocation_metadata()
    return {name.encode(): value.encode(errors="replace") for name, value in metadata if isinstance(value, str)}


def _set_status(context: Context, error: ApiError) -> None:
    context.set_code(_CODE_OF_STATUS.get(error.status, StatusCode.INTERNAL))
    context.set_details(error.message.encode()[:_DETAILS_BYTES].decode(errors="ignore"))
