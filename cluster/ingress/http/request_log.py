"""Gives every request an id, and logs and counts each POST when it ends. No text of a prompt or reply is logged."""

import asyncio
import json
import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.cluster.ingress.apis.error_shapes import is_anthropic_route
from lockstep.cluster.ingress.outputs.generation import Generation
from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.relay import MetricsRelay

logger = logging.getLogger("lockstep.requests")

CLIENT_LEFT = 499
"""nginx's status for it. It is never sent."""
_ID_HEADER = b"x-request-id"
_CLEAN_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_SCOPE_KEY = "lockstep.record"


@dataclass
class Record:
    """What is known of one request so far."""

    offered_id: str | None
    """The client's or a proxy's, if it is clean text. It need not be unique."""
    proxy_sends_id: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Once there is a job, the job's: the reply's id ends with it, and each sequence's begins with it."""
    arrived: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    generation: Generation | None = None

    def headers(self, path: str) -> list[tuple[bytes, bytes]]:
        """For the response. Anthropic's clients look for the id under another name."""
        names = [] if self.proxy_sends_id else [_ID_HEADER]
        if is_anthropic_route(path):
            names.append(b"request-id")
        return [(name, (self.offered_id or self.id).encode()) for name in names]

    @staticmethod
    def of(scope: Scope) -> "Record":
        record: Record = scope[_SCOPE_KEY]
        return record


class RequestLog:
    """ASGI middleware. It stands before the key check, so that refusals are seen too."""

    def __init__(self, app: ASGIApp, courier: MetricsRelay, *, writes_lines: bool, proxy_sends_id: bool) -> None:
        self._app, self._courier = app, courier
        self._writes_lines, self._proxy_sends_id = writes_lines, proxy_sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        offered = clean_id(dict(scope["headers"]).get(_ID_HEADER, b""))
        scope[_SCOPE_KEY] = record = Record(offered, self._proxy_sends_id)
        sent_status = CLIENT_LEFT

        async def watch(message: Message) -> None:
            nonlocal sent_status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message["headers"] = [*message["headers"], *record.headers(scope["path"])]
            elif not message.get("more_body"):
                record.status = sent_status
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except (asyncio.CancelledError, ConnectionError):
            raise
        except Exception:
            record.status = 500
            raise
        finally:
            if scope["method"] == "POST":
                report(record, scope["path"], self._courier, writes_lines=self._writes_lines)


def clean_id(offered: bytes) -> str | None:
    """Return a client's id if it is safe in a header and a log line."""
    return offered.decode() if _CLEAN_ID.fullmatch(offered) else None


def report(record: Record, path: str, courier: MetricsRelay, *, writes_lines: bool) -> None:
    """Count and log a request that has ended."""
    if record.generation is not None and record.generation.error is not None:
        record.status = record.generation.error.status  # A stream has sent 200 by then.
    tally = courier.tally()
    tally.add(catalog.RESPONSES, label=str(record.status))
    if record.status == 429:
        tally.add(catalog.REJECTIONS, label=catalog.QUEUE_FULL)
    if writes_lines:
        logger.log(logging.WARNING if record.status >= 500 else logging.INFO, "%s", _line(record, path))


def _line(record: Record, path: str) -> str:
    fields: dict[str, object] = {"x_request_id": record.offered_id, "status": record.status}
    if (generation := record.generation) is not None:
        usage, meter = generation.usage(), generation.meter
        fields |= {
            "finish": ",".join(generation.finish_reasons) or None,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "group": ",".join(meter.group_ids) or None,
            "first_token_s": meter.first_token_s,
        }
    fields["total_s"] = time.monotonic() - record.arrived
    if generation is not None and generation.error is not None:
        # Only these: the message of a request that was not valid may quote it.
        fields["error"] = json.dumps(generation.error.message)
    shown = {name: f"{value:.3f}" if isinstance(value, float) else value for name, value in fields.items()}
    pairs = " ".join(f"{name}={value}" for name, value in shown.items() if value is not None)
    return f"request {record.id} POST {quote(path[:64], errors='replace')} {pairs}"
