"""The ranks' store and collectives listen no wider than their group reaches."""

import asyncio
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.process_launcher import ChildProcess, ProcessLauncher
from lockstep.cluster.group.worker_group import WorkerGroup
from lockstep.cluster.protocol.channel import connect
from lockstep.workers.collectives.nccl import NcclGroup, interface_with
from lockstep.workers.protocol.cache_kinds import PagedKv
from lockstep.workers.protocol.messages import Done, Hello, Host, Hosting, Join, Load, Loaded
from lockstep.workers.protocol.wire import encode
from lockstep.workers.watch import Watch
from tests import programs
from tests.controller.test_faults import generate_through, pids
from tests.end_to_end.two_hosts import NEAR, two_hosts

RANK = f"""
import os, sys
from lockstep.workers.rank.process import run_rank
from lockstep.workers.protocol.wire import HEADER, decode
run_rank(decode(sys.stdin.buffer.read()[HEADER.size :]), sys.argv[1], "{NEAR}", 0)
os._exit(0)
"""


class OnNode(ChildProcess):
    def __init__(self, invitation, node_id):
        self._popen = subprocess.Popen([sys.executable, "-c", RANK, node_id], stdin=subprocess.PIPE)
        with self._popen.stdin as stdin:
            stdin.write(encode(invitation))


class NodeLauncher(ProcessLauncher):
    """Its ranks have an address beyond loopback, as on a node of a Ray cluster."""

    def __init__(self):
        super().__init__()
        self.nodes = ["first", "first"]

    def launch(self, seat, invitation):
        return OnNode(invitation, self.nodes[seat])


def listening(group):
    table = subprocess.run([programs.require("ss"), "-Hltnp"], capture_output=True, text=True, check=True).stdout
    rows = [row for row in table.splitlines() if any(f"pid={pid}," in row for pid in pids(group))]
    return {row.split()[3].rpartition(":")[0] for row in rows}


def test_ranks_listen_on_loopback_until_their_group_spans_two_nodes(worker, make_requests):
    launcher = NodeLauncher()
    with two_hosts(), LocalGroup(GroupConfig(worker, size=2, collective="gloo"), launcher) as group:
        assert listening(group) == {"127.0.0.1"}
        survivor, victim = pids(group)
        launcher.nodes[1] = "second"
        (reply,) = generate_through(group, make_requests(1), lambda: os.kill(victim, signal.SIGKILL))
        assert (len(reply.tokens), pids(group)[0]) == (24, survivor)
        assert NEAR in listening(group)


def test_nccl_takes_loopback_on_one_node_even_if_it_was_told_the_way_to_others():
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="eth0"):
        NcclGroup("127.0.0.1", torch.device("cuda", 0), Watch())
        assert os.environ["NCCL_SOCKET_IFNAME"] == f"={interface_with('127.0.0.1')}"


def test_nccl_ranks_that_met_on_loopback_are_restarted_when_their_group_comes_to_span_two_nodes(worker):
    """The ranks are played by the test, as NCCL needs GPUs."""
    nodes, joins = ["first", "first"], []

    class Played:
        def __init__(self, seat, invitation):
            self.task = asyncio.create_task(self.connect(invitation, nodes[seat]))

        async def connect(self, invitation, node):
            for name in ("steps", "control"):
                hello = Hello(invitation.ticket, name, id(self), 0.0, node, NEAR, 0)
                await connect(invitation.controller, partial(self.on_open, hello), 10)

        def on_open(self, hello, channel):
            channel.on_message = partial(self.obey, channel)
            channel.send(hello)

        def obey(self, channel, command):
            if isinstance(command, Join):
                joins.append((id(self), command.own_host))
            channel.send(
                {Load: Loaded("cuda", 1, 1, 64, [PagedKv()]), Host: Hosting("store"), Join: Done()}[type(command)]
            )

        async def wait(self):
            await asyncio.Future()

        async def kill(self, hello):
            played.append(self)  # Which keeps its id from being used again.

    async def test():
        launcher = mock.Mock(host="127.0.0.1", launch=Played)
        group = WorkerGroup(GroupConfig(replace(worker, device="cuda"), size=2), launcher, pytest.fail, pytest.fail)
        await group.roster.start()
        await group.form(1)
        nodes[1] = "second"
        group.ranks[1].drop()
        await group.form(2)
        await group.roster.close()

    played = []
    asyncio.run(asyncio.wait_for(test(), 30))
    assert [host for _, host in joins] == ["127.0.0.1", "127.0.0.1", NEAR, NEAR]
    assert len({process for process, _ in joins}) == 4
