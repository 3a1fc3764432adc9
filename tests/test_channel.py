import asyncio
from dataclasses import replace

import pytest

from cluster.channel import connect, listen
from workers.connection import Connection
from workers.messages import Abort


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
