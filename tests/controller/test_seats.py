"""Keeping a group's seats filled, when launching and loading go wrong."""

import os
import signal
import time
from dataclasses import replace

import psutil
import pytest

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group import roster
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.process_launcher import ProcessLauncher
from tests.server import wait_for


class UnreliableLauncher(ProcessLauncher):
    """Its second launch raises, and its third gives a process that freezes before it connects."""

    launches = 0

    def launch(self, seat, invitation):
        self.launches += 1
        if self.launches == 2:
            raise BlockingIOError("no more processes")
        process = super().launch(seat, invitation)
        if self.launches == 3:
            self.frozen = psutil.Process(process._popen.pid)
            self.frozen.suspend()
        return process


def kill(group, rank):
    os.kill(group.status().ranks[rank].pid, signal.SIGKILL)


def test_a_launch_that_raises_or_freezes_is_tried_again(worker, make_requests, monkeypatch):
    monkeypatch.setattr(roster, "LEAST_LAUNCH_TIMEOUT_S", 0)
    launcher = UnreliableLauncher()
    with LocalGroup(GroupConfig(worker, placement_timeout_s=6), launcher) as group:
        kill(group, 0)
        assert group.generate(make_requests(1), timeout_s=60)[0].finish_reason == "length"
        assert (launcher.launches, launcher.frozen.is_running()) == (4, False)


def test_a_group_starts_with_the_fewest_ranks_allowed_if_there_is_no_room_for_more(worker):
    launcher = ProcessLauncher()
    launcher.retire(0)
    with LocalGroup(GroupConfig(worker, size=2, min_size=1, reshard_delay_s=0.5), launcher) as group:
        assert len(group.status().ranks) == 1


def test_stages_lose_ranks_only_together_and_leave_an_odd_process_out(worker, make_requests):
    launcher = ProcessLauncher()
    launcher.retire(3)
    config = GroupConfig(replace(worker, stage_layers=[1, 1]), size=4, min_size=2, reshard_delay_s=0.5)
    with LocalGroup(config, launcher) as group:
        wait_for(lambda: len(group._controller.group.roster.seated) == 3, "the third process")
        time.sleep(1)  # It has been back for longer than the delay.
        assert group.generate(make_requests(1))[0].finish_reason == "length"
        assert ([rank.stage for rank in group.status().ranks], group.status().epoch) == ([0, 1], 1)
        links = group._controller.group.roster.seated
        assert group._controller.group._even_out(links) == [links[0], links[2]]


@pytest.fixture
def unfit(flags):
    yield flags / "unfit"
    (flags / "unfit").unlink(missing_ok=True)


def test_a_seat_that_keeps_failing_to_load_is_rested_and_then_tried_again(worker, make_requests, unfit, monkeypatch):
    monkeypatch.setattr(roster, "FIRST_REST_S", 8)
    with LocalGroup(GroupConfig(worker, size=2, min_size=1, reshard_delay_s=4)) as group:
        unfit.touch()
        kill(group, 1)
        assert group.generate(make_requests(1), timeout_s=60)[0].finish_reason == "length"
        assert len(group.status().ranks) == 1
        assert "a planted bad node" in group.status().incidents[-1].cause
        unfit.unlink()
        wait_for(lambda: (status := group.status()).state == "ready" and len(status.ranks) == 2, "two ranks")
