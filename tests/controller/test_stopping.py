"""Nothing takes a graceful stop for a crash."""

import asyncio
import os
import signal

import psutil

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.cluster.protocol.channel import listen
from lockstep.cluster.protocol.request import Output
from lockstep.workers.protocol.messages import Invitation, Leave
from tests.controller.test_own_bugs import served
from tests.router.test_router import until


def test_an_ingress_that_is_behind_with_its_reading_still_learns_that_the_stop_was_meant(worker, make_requests):
    async def test():
        async with served(worker) as (controller, server, router):
            (request,) = make_requests(1, max_tokens=200)
            stream = router.open([request])
            await stream.read()
            controller.on_outputs([Output(request.id, 0, [2**20] * 2**21)])  # More than the sockets hold.
            server.stop()
            await until(lambda: router.describe()["ingress"]["parked"])
            assert (router.describe()["ingress"]["incidents"], router.describe()["groups"]) == ([], [])

    asyncio.run(test())


class SignalledLauncher(ProcessLauncher):
    """Its processes get the signals of their process group as soon as they exist."""

    def launch(self, seat, invitation):
        others = set(psutil.Process().children())
        process = super().launch(seat, invitation)
        for child in set(psutil.Process().children()) - others:
            child.send_signal(signal.SIGINT)
            child.send_signal(signal.SIGTERM)
        return process


def test_ranks_leave_a_signal_to_their_process_group_to_the_parent(worker, make_requests):
    with LocalGroup(GroupConfig(worker), SignalledLauncher()) as group:
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(group.status().ranks[0].pid, number)
        assert len(group.generate(make_requests(1))[0].tokens) == 24
        assert group.status().incidents == []


def test_a_rank_whose_controller_hangs_up_during_a_command_exits_without_a_traceback(worker, capfd):
    async def test():
        channels = asyncio.Queue()

        def on_open(channel):
            channel.on_message = lambda hello: hello.connection == "steps" and channels.put_nowait(channel)

        server, endpoint = await listen("127.0.0.1", on_open)
        process = ProcessLauncher().launch(0, Invitation(endpoint, "ticket"))
        steps = await channels.get()
        for _ in range(20):
            steps.send(Leave(1))
        steps.close()
        assert await process.wait() == "it exited with status 0"
        server.close()

    asyncio.run(asyncio.wait_for(test(), 60))
    assert "Traceback" not in capfd.readouterr().err
