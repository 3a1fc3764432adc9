"""The link between two stages of the CPU back end: a TCP connection, whose buffers let a sender run ahead."""

import hmac
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.errors import CollectiveError
from lockstep.workers.protocol.connection import listen_on
from lockstep.workers.watch import Watch

_POLL_S = 0.02
_TICKET_TIMEOUT_S = 2.0
_CONNECT_TIMEOUT_S = 10.0


class SocketLink:
    """No wait has a deadline, as an earlier stage may take any time. The controller aborts a group that is stuck."""

    def __init__(self, connection: socket.socket, watch: Watch) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_POLL_S)
        self._socket, self._watch = connection, watch

    @classmethod
    def connect(cls, address: str, watch: Watch) -> "SocketLink":
        """Reach a `LinkListener`, which need not be accepting yet."""
        ticket, _, place = address.partition("@")
        host, _, port = place.rpartition(":")
        try:
            connection = socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S)
            connection.sendall(ticket.encode())
        except OSError as error:
            raise CollectiveError(
                f"a rank cannot reach the next stage at {place} ({error}): its rank died, "
                "or a firewall is between the hosts, which must reach each other on every port"
            ) from error
        return cls(connection, watch)

    def send(self, rows: NDArray[np.float32]) -> None:
        self._move(self._socket.send, memoryview(rows.tobytes()), "next")

    def receive(self, rows: NDArray[np.float32]) -> None:
        arrived = np.empty(rows.shape, np.float32)
        self._move(self._socket.recv_into, arrived.data.cast("B"), "previous")
        rows[:] = arrived

    def close(self) -> None:
        self._socket.close()

    def _move(self, call: Callable[[memoryview], int], data: memoryview, side: str) -> None:
        while data:
            self._watch.check()
            try:
                if not (count := call(data)):
                    raise ConnectionError("it closed the connection")
            except OSError as error:
                if isinstance(error, TimeoutError) and error.errno is None:  # With a number, it is TCP that gave up.
                    continue
                raise CollectiveError(f"a rank lost the {side} stage: {error}") from error
            data = data[count:]
            self._watch.advance()


class LinkListener:
    """The receiving end, until it is connected. Its address holds a ticket that admits one connection."""

    def __init__(self, host: str) -> None:
        self._socket = listen_on(host)
        self._socket.settimeout(_POLL_S)
        self._ticket = secrets.token_hex(16)
        self.address = f"{self._ticket}@{host}:{self._socket.getsockname()[1]}"

    def accept(self, watch: Watch, timeout_s: float) -> SocketLink:
        deadline = time.monotonic() + timeout_s
        with self._socket:
            while time.monotonic() < deadline:
                watch.check()
                with suppress(TimeoutError, ConnectionError):
                    connection, _ = self._socket.accept()
                    if self._admits(connection):
                        return SocketLink(connection, watch)
                    connection.close()
        raise CollectiveError(f"the previous stage did not connect within {timeout_s:g} s")

    def close(self) -> None:
        self._socket.close()

    def _admits(self, connection: socket.socket) -> bool:
        connection.settimeout(_TICKET_TIMEOUT_S)
        try:
            return hmac.compare_digest(connection.recv(len(self._ticket)), self._ticket.encode())
        except OSError:
            return False
