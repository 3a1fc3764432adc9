import asyncio
from dataclasses import replace

import pytest

from lockstep.cluster.protocol.channel import connect, listen
from lockstep.workers.protocol.connection import Connection
from lockstep.workers.protocol.messages import Abort


def run_with_echo_server(client):
    async def main():
        opened = []

        def echo(channel):
            opened.append(channel)
            channel.on_message = channel.send

        server, endpoint = await listen("127.0.0.1", echo)
        async with server:
            await client(endpoint)
            for channel in opened:
                channel.close()
        return len(opened)

    return asyncio.run(main())


def test_large_and_small_messages_arrive_whole_and_in_order():
    messages = [Abort(1), "x" * 3_000_000, Abort(2)]

    def talk(endpoint):
        connection = Connection(endpoint)
        for message in messages:
            connection.send(message)
        assert [connection.receive() for _ in messages] == messages

    assert run_with_echo_server(lambda endpoint: asyncio.to_thread(talk, endpoint)) == 1


def test_neither_kind_of_client_gets_in_without_the_secret():
    async def client(endpoint):
        wrong = replace(endpoint, secret="a guess")
        with pytest.raises(ConnectionError):
            await asyncio.to_thread(Connection, wrong)
        with pytest.raises(ConnectionError):
            await connect(wrong, lambda _: pytest.fail("it trusted the server"), 5)

    assert run_with_echo_server(client) == 0


def run_with_blocking_peer(test):
    """Give `test` a channel, and the connection at its other end, which reads only when told to."""

    async def main():
        opened = asyncio.Queue()
        server, endpoint = await listen("127.0.0.1", opened.put_nowait)
        async with server, asyncio.timeout(60):
            peer = await asyncio.to_thread(Connection, endpoint)
            channel = await opened.get()
            try:
                await test(channel, peer)
            finally:
                channel.close()

    asyncio.run(main())


def test_a_peer_that_stops_reading_is_dropped_before_it_costs_much_memory():
    async def test(channel, _):
        closed, sent_mib = asyncio.Event(), 0
        channel.on_close = closed.set
        while not closed.is_set():
            assert sent_mib < 100
            channel.send(bytes(2**20))
            sent_mib += 1
            await asyncio.sleep(0)

    run_with_blocking_peer(test)


def test_one_message_over_the_limit_and_those_behind_it_reach_a_peer_that_is_slow_to_begin():
    async def test(channel, peer):
        messages = [Abort(1), bytes(80 * 2**20), Abort(2), Abort(3)]
        for message in messages:
            channel.send(message)
            await asyncio.sleep(0)
        for message in messages:
            assert (await asyncio.to_thread(peer.receive) == message) is True

    run_with_blocking_peer(test)
