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
from lockstep.cluster.ingress.job import Job
from lockstep.cluster.ingress.outputs.running_job import RunningJob
from lockstep.cluster.ingress.served_model import ServedModel, ServedModels
from lockstep.cluster.metrics import catalog

logger = logging.getLogger("lockstep.requests")

CLIENT_LEFT = 499
"""nginx's status for it. It is never sent."""
_ID_HEADER = b"x-request-id"
_CLEAN_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_SCOPE_KEY = "lockstep.entry"


@dataclass
class LogEntry:
    """What is known of one request so far."""

    offered_id: str | None
    """The client's or a proxy's, if it is clean text. It need not be unique."""
    proxy_sends_id: bool
    model: ServedModel
    """The one that it is counted for. That is the default model until there is a job."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Once there is a job, the job's: the reply's id ends with it, and each sequence's begins with it."""
    arrived: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    running: RunningJob | None = None

    def start(self, job: Job, model: ServedModel, tenant: str) -> RunningJob:
        self.id, self.model = job.id, model
        self.running = RunningJob(job, model.tokenizer, model.router, self.arrived, tenant)
        return self.running

    def headers(self, path: str) -> list[tuple[bytes, bytes]]:
        """For the response. Anthropic's clients look for the id under another name."""
        names = [] if self.proxy_sends_id else [_ID_HEADER]
        if is_anthropic_route(path):
            names.append(b"request-id")
        return [(name, (self.offered_id or self.id).encode()) for name in names]

    @staticmethod
    def of(scope: Scope) -> "LogEntry":
        entry: LogEntry = scope[_SCOPE_KEY]
        return entry


class RequestLog:
    """ASGI middleware. It stands before the key check, so that refusals are seen too."""

    def __init__(self, app: ASGIApp, models: ServedModels, *, writes_lines: bool, proxy_sends_id: bool) -> None:
        self._app, self._models = app, models
        self._writes_lines, self._proxy_sends_id = writes_lines, proxy_sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        offered = clean_id(dict(scope["headers"]).get(_ID_HEADER, b""))
        scope[_SCOPE_KEY] = entry = LogEntry(offered, self._proxy_sends_id, self._models.default)
        sent_status = CLIENT_LEFT

        async def watch(message: Message) -> None:
            nonlocal sent_status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message["headers"] = [*message["headers"], *entry.headers(scope["path"])]
            elif not message.get("more_body"):
                entry.status = sent_status
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except (asyncio.CancelledError, ConnectionError):
            raise
        except Exception:
            entry.status = 500
            raise
        finally:
            if scope["method"] == "POST":
                report(entry, scope["path"], writes_lines=self._writes_lines)


def clean_id(offered: bytes) -> str | None:
    """Return a client's id if it is safe in a header and a log line."""
    return offered.decode() if _CLEAN_ID.fullmatch(offered) else None


def report(entry: LogEntry, path: str, *, writes_lines: bool) -> None:
    """Count and log a request that has ended."""
    if entry.running is not None and entry.running.error is not None:
        entry.status = entry.running.error.status  # A stream has sent 200 by then.
    tally = entry.model.router.counts.tally()
    tally.add(catalog.RESPONSES, label=str(entry.status))
    if entry.status == 429:
        tally.add(catalog.REJECTIONS, label=catalog.QUEUE_FULL)
    if writes_lines:
        logger.log(logging.WARNING if entry.status >= 500 else logging.INFO, "%s", _line(entry, path))


def _line(entry: LogEntry, path: str) -> str:
    fields: dict[str, object] = {"x_request_id": entry.offered_id, "status": entry.status}
    if (running := entry.running) is not None:
        usage, meter = running.usage(), running.meter
        fields |= {
            "finish": ",".join(running.finish_reasons) or None,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "group": ",".join(meter.group_ids) or None,
            "first_token_s": meter.first_token_s,
        }
    fields["total_s"] = time.monotonic() - entry.arrived
    if running is not None and running.error is not None:
        # Only these: the message of a request that was not valid may quote it.
        fields["error"] = json.dumps(running.error.message)
    shown = {name: f"{value:.3f}" if isinstance(value, float) else value for name, value in fields.items()}
    pairs = " ".join(f"{name}={value}" for name, value in shown.items() if value is not None)
    return f"request {entry.id} POST {quote(path[:64], errors='replace')} {pairs}"
