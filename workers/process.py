"""The life of a rank's process, whoever started it. `python -m workers.process` reads its invitation from stdin."""

import contextlib
import os
import sys

import psutil

from workers.connection import Connection
from workers.control import Control
from workers.messages import Hello, Invitation
from workers.rank import Rank
from workers.wire import HEADER, decode


def run_rank(invitation: Invitation, node_id: str, node_address: str, device_index: int | None) -> None:
    """Connect to the controller and serve it until it goes."""
    started_at = psutil.Process().create_time()
    steps, control = Connection(invitation.controller), Connection(invitation.controller)
    steps.send(Hello(invitation.ticket, "steps", os.getpid(), started_at, node_id, node_address, device_index))
    control.send(Hello(invitation.ticket, "control", os.getpid(), started_at, node_id, node_address, device_index))
    with contextlib.suppress(OSError):
        Rank(steps, Control(control)).serve()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The controller was stopped while this process started.
        run_rank(decode(sys.stdin.buffer.read()[HEADER.size :]), "local", "127.0.0.1", int(sys.argv[1]))
    os._exit(0)
