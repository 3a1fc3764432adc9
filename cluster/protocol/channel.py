"""The event-loop end of an authenticated connection; see `workers.protocol.connection` for the handshake."""

import asyncio
import contextlib
import hmac
import logging
import secrets
from collections.abc import Callable
from typing import Any, cast

from lockstep.workers.protocol.connection import CHALLENGE_BYTES, HANDSHAKE_TIMEOUT_S, PROOF_BYTES, Endpoint, prove
from lockstep.workers.protocol.wire import HEADER, decode, encode

logger = logging.getLogger("lockstep")

MAX_UNSENT_BYTES = 64 * 2**20
_CONGESTED_BYTES = MAX_UNSENT_BYTES // 4


class Channel(asyncio.Protocol):
    """Delivers messages by callback, with no task between. Set the callbacks in `on_open`.

    A peer is dropped once more than `max_unsent_bytes` wait for it, not counting the largest message. So a message of
    any size gets through, and a sender of many large ones must hold them back while the channel `is_congested`.
    """

    def __init__(self, secret: str, on_open: Callable[["Channel"], None], *, is_server: bool) -> None:
        self.on_message: Callable[[Any], None] = lambda _: None
        self.on_close: Callable[[], None] = lambda: None
        self.on_bug: Callable[[Exception], None] = self._close_for_bug
        """Gets what `on_message` raises."""
        self.max_unsent_bytes: float = MAX_UNSENT_BYTES
        self.closed = asyncio.Event()
        self._secret, self._on_open, self._is_server = secret, on_open, is_server
        self._challenge = secrets.token_bytes(CHALLENGE_BYTES)
        self._answered = self.trusted = self._finishing = False
        self._buffer = bytearray()
        self._largest_unsent_bytes = 0

    @property
    def is_congested(self) -> bool:
        return self._transport.get_write_buffer_size() > _CONGESTED_BYTES

    def send(self, value: object) -> None:
        self.send_frame(encode(value))

    def send_frame(self, frame: bytes) -> None:
        """Does nothing once the connection is closed."""
        if self._finishing or self._transport.is_closing():
            return
        unsent = self._transport.get_write_buffer_size()
        largest = min(self._largest_unsent_bytes, unsent)
        if unsent - largest > self.max_unsent_bytes:
            peer = self._transport.get_extra_info("peername")
            logger.warning("the peer at %s has left %d bytes unread: closing its connection", peer, unsent)
            self.close()
            return
        self._largest_unsent_bytes = max(largest, len(frame))
        self._transport.write(frame)

    def finish(self) -> None:
        """Close once the peer has read all that was sent. No message is delivered after this.

        What the peer still sends is read and dropped: a socket that is closed with unread data resets the connection.
        """
        if not self._finishing and not self._transport.is_closing():
            self._finishing = True
            with contextlib.suppress(OSError):  # The peer has gone first.
                self._transport.write_eof()

    def close(self) -> None:
        """Drop the connection. No message is delivered after this, and `on_close` follows."""
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT_S, self.close)
        self._transport.write(self._challenge)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        if exc is not None and not isinstance(exc, OSError):
            logger.critical("a message could not be read, which closed its connection", exc_info=exc)
        self.closed.set()
        self.on_close()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if not self.trusted:
            self._shake_hands()
        while self.trusted and len(buffer) >= HEADER.size and not self._transport.is_closing():
            end = HEADER.size + HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            body = buffer[HEADER.size : end]
            del buffer[:end]
            if not self._finishing:
                self._deliver(decode(body))

    def _deliver(self, message: object) -> None:
        try:
            self.on_message(message)
        except Exception as error:
            self.on_bug(error)

    def _close_for_bug(self, error: Exception) -> None:
        logger.critical("a message met a bug, which closed its connection", exc_info=error)
        self.close()

    def _shake_hands(self) -> None:
        if not self._answered and len(self._buffer) >= CHALLENGE_BYTES:
            self._answered = True
            self._transport.write(prove(self._secret, bytes(self._buffer[:CHALLENGE_BYTES]), as_server=self._is_server))
            del self._buffer[:CHALLENGE_BYTES]
        if self._answered and len(self._buffer) >= PROOF_BYTES:
            expected = prove(self._secret, self._challenge, as_server=not self._is_server)
            self.trusted = hmac.compare_digest(self._buffer[:PROOF_BYTES], expected)
            del self._buffer[:PROOF_BYTES]
            if not self.trusted:
                self.close()
                return
            self._deadline.cancel()
            self._on_open(self)


async def listen(host: str, on_open: Callable[[Channel], None]) -> tuple[asyncio.Server, Endpoint]:
    """Accept, on a free port of `host`, whoever knows the returned endpoint's new secret."""
    secret = secrets.token_hex(32)
    server = await asyncio.get_running_loop().create_server(lambda: Channel(secret, on_open, is_server=True), host, 0)
    return server, Endpoint(host, server.sockets[0].getsockname()[1], secret)


async def connect(endpoint: Endpoint, on_open: Callable[[Channel], None], timeout_s: float) -> None:
    """Return once `on_open` has been called, or raise `OSError`."""
    loop = asyncio.get_running_loop()
    settled = asyncio.Event()

    def opened(channel: Channel) -> None:
        on_open(channel)
        settled.set()

    channel = Channel(endpoint.secret, opened, is_server=False)
    channel.on_close = settled.set
    async with asyncio.timeout(timeout_s):
        await loop.create_connection(lambda: channel, endpoint.host, endpoint.port)
        try:
            await settled.wait()
        finally:
            if not channel.trusted:
                channel.close()
    if not channel.trusted:
        raise ConnectionError(f"{endpoint.host}:{endpoint.port} closed the connection or does not know the secret")
