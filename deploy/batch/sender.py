"""Gets each request a final answer: one that is about the request, and not about the server being away."""

import asyncio
import json
import logging
import math
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx

from deploy.batch.request import BatchRequest
from deploy.clients.server import Server, api_error, json_object
from deploy.errors import ServeError

logger = logging.getLogger("lockstep")

FIRST_WAIT_S, LONGEST_WAIT_S = 0.5, 15.0
_WARNING_PERIOD_S = 30.0
_TRY_AGAIN = frozenset({408, 429, 502, 503, 504})


@dataclass(frozen=True)
class Target:
    server: Server
    concurrency: int
    """How many requests to keep in flight, unless the user says."""
    transport: httpx.AsyncBaseTransport | None = None
    """Set for a server inside this process."""


class Sender:
    def __init__(self, target: Target, *, priority: int, retry_timeout_s: float, request_timeout_s: float) -> None:
        self._target, self._server = target, target.server
        self._retry_timeout_s, self._request_timeout_s = retry_timeout_s, request_timeout_s
        self._defaults: dict[str, Any] = {"priority": priority}
        self._answered_at = self._warned_at = -math.inf

    def connect(self) -> httpx.AsyncClient:
        """Make a client for one request at a time. A shared pool's cost for each grows with the number in flight."""
        options = self._server.client_options(self._request_timeout_s)
        return httpx.AsyncClient(**options, transport=self._target.transport)

    async def greet(self, model: str | None) -> None:
        """Find a wrong address, key or model before it can become a file of error rows."""
        async with self.connect() as client:
            response = await self._insist(client, client.build_request("GET", "/v1/models"))
        self._defaults["model"] = self._server.choose_model(self._server.read_models(response), model)

    async def send(self, client: httpx.AsyncClient, request: BatchRequest) -> httpx.Response:
        body = {name: value for name, value in request.body.items() if name not in ("stream", "stream_options")}
        body |= {name: value for name, value in self._defaults.items() if body.get(name) is None}
        content, headers = json.dumps(body, separators=(",", ":")), {"content-type": "application/json"}
        return await self._insist(client, client.build_request("POST", request.url, content=content, headers=headers))

    async def _insist(self, client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        """Try for as long as any request is being answered, and for the retry timeout after that."""
        failing_since, wait_s = None, FIRST_WAIT_S
        while True:
            try:
                response = await client.send(request)
            except httpx.RequestError as error:
                problem, asked_s = self._server.describe_failure(error), 0.0
            else:
                if response.status_code in (401, 403) or 300 <= response.status_code < 400:
                    raise ServeError(self._server.describe_refusal(response))
                if _is_final(response):
                    self._answered_at = time.monotonic()
                    return response
                problem, asked_s = self._server.describe_refusal(response), _retry_after_s(response)
            now = time.monotonic()
            failing_since = failing_since or now
            left_s = max(failing_since, self._answered_at) + self._retry_timeout_s - now
            if left_s <= 0:
                raise ServeError(f"gave up after {self._retry_timeout_s:g} s (--retry-timeout): {problem}")
            if now - self._warned_at > _WARNING_PERIOD_S:
                self._warned_at = now
                logger.warning("%s; trying again for up to %g s", problem, self._retry_timeout_s)
            await asyncio.sleep(min(max(wait_s * random.uniform(0.5, 1), asked_s), left_s))
            wait_s = min(2 * wait_s, LONGEST_WAIT_S)


def _is_final(response: httpx.Response) -> bool:
    """A proxy with nothing behind it can say 200, 404 or 500, but not in the API's own JSON."""
    if response.status_code == 200:
        return json_object(response) is not None
    if response.status_code == 404 or response.status_code >= 500:
        return response.status_code not in _TRY_AGAIN and api_error(response) is not None
    return response.status_code not in _TRY_AGAIN


def _retry_after_s(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    return float(value) if value.isdecimal() else 0.0
