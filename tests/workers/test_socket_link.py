import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from lockstep.workers.collectives.socket_link import LinkListener, SocketLink
from lockstep.workers.errors import AbortedError, CollectiveError
from lockstep.workers.watch import Watch

ROWS = np.random.default_rng(0).random((2048, 4096), np.float32)
"""More than the sockets' buffers hold."""


@pytest.fixture
def watch():
    return Watch()


@pytest.fixture
def link(watch):
    """Another connection has come first, with a wrong ticket."""
    listener = LinkListener("127.0.0.1")
    with (
        closing(SocketLink.connect(f"{'0' * 32}@{listener.address.partition('@')[2]}", watch)),
        closing(SocketLink.connect(listener.address, watch)) as sender,
        closing(listener.accept(watch, 30)) as receiver,
    ):
        yield sender, receiver


def test_some_columns_arrive_whole_from_the_holder_of_the_ticket(link):
    (sender, receiver), arrived = link, np.zeros_like(ROWS)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sender.send, ROWS[:, 5:])
        receiver.receive(arrived[:, :-5])
    assert np.array_equal(arrived[:, :-5], ROWS[:, 5:])


@pytest.mark.parametrize("side", ["send", "receive"])
def test_an_abort_ends_a_wait_on_a_frozen_peer(link, watch, side):
    threading.Timer(0.1, watch.set_aborted, [True]).start()
    with pytest.raises(AbortedError):
        getattr(link[side == "receive"], side)(ROWS.copy())


def test_a_peer_that_is_gone_is_named(link):
    sender, receiver = link
    sender.close()
    with pytest.raises(CollectiveError, match="lost the previous stage"):
        receiver.receive(ROWS.copy())
