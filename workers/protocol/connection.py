"""An authenticated connection that carries messages: the proof that both ends give, and the blocking end.

Each end sends a random challenge and must answer the other's with an HMAC under a shared secret, so the
secret never crosses the network. Traffic is not encrypted.
"""

import hmac
import secrets
import select
import socket
from typing import Any

from lockstep.workers.protocol.wire import HEADER, decode, encode, message

CHALLENGE_BYTES = PROOF_BYTES = 32
HANDSHAKE_TIMEOUT_S = 30.0


@message
class Endpoint:
    host: str
    port: int
    secret: str


def prove(secret: str, challenge: bytes, *, as_server: bool) -> bytes:
    """The role is part of the proof, so that a challenge cannot be answered by echoing it back."""
    return hmac.digest(secret.encode(), bytes([as_server]) + challenge, "sha256")


def listen_on(host: str) -> socket.socket:
    """Listen on a free port of `host` alone."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server((str(address[0]), 0), family=family)


class Connection:
    """For one thread. Every method raises `OSError` once the other end is gone."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._socket = socket.create_connection((endpoint.host, endpoint.port), HANDSHAKE_TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        self._socket.sendall(challenge)
        self._socket.sendall(prove(endpoint.secret, bytes(self._read(CHALLENGE_BYTES)), as_server=False))
        if not hmac.compare_digest(self._read(PROOF_BYTES), prove(endpoint.secret, challenge, as_server=True)):
            raise ConnectionError(f"{endpoint.host}:{endpoint.port} does not know the secret")
        self._socket.settimeout(None)

    def send(self, *values: object) -> None:
        self._socket.sendall(b"".join(map(encode, values)))

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return decode(self._read(size))

    def wait_readable(self, timeout_s: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            if not (count := self._socket.recv_into(missing)):
                raise ConnectionError("the other end closed the connection")
            missing = missing[count:]
        return data
