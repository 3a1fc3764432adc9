"""Server-sent events over ASGI, kept alive through silence."""

import asyncio
import time

from starlette.types import Send

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}
"""JSON lets these stand in a string, but a client that uses `str.splitlines`, as httpx does, cuts the event there."""


class EventStream:
    """The status line goes out with the first bytes, so a failure before them can still choose its own."""

    def __init__(self, send: Send, keep_alive_s: float) -> None:
        self._send = send
        self._keep_alive_s = keep_alive_s
        self._last_write = time.monotonic()
        self._writing = asyncio.Lock()
        self.has_started = False

    def __enter__(self) -> None:
        self._keep_alive = asyncio.create_task(self._comment_on_silence())

    def __exit__(self, *_: object) -> None:
        self._keep_alive.cancel()

    async def write(self, events: bytes, *, is_last: bool = False) -> None:
        if not events.isascii():
            for raw, escape in _LINE_BREAKS.items():
                events = events.replace(raw, escape)
        async with self._writing:
            if is_last:
                self._keep_alive.cancel()
            if not self.has_started:
                self.has_started = True
                await self._send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
            await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})
            self._last_write = time.monotonic()

    async def _comment_on_silence(self) -> None:
        """Wake once a period and look at the clock, so that a write need not set a timer."""
        while True:
            remaining_s = self._last_write + self._keep_alive_s - time.monotonic()
            if remaining_s > 0:
                await asyncio.sleep(remaining_s)
            else:
                await self.write(b": keep-alive\n\n")
