"""Where the seats of two stages of three lie, on nodes of four GPUs. A letter is a node, in the order of the seats."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lockstep.cluster.group.ray_seats import order_by_stage
from lockstep.deploy.runtime.local_ray import private_environment


@pytest.fixture(scope="module")
def seen(environment):
    with tempfile.TemporaryDirectory(prefix="seats-", dir="/tmp") as folder:
        own = environment | private_environment(Path(folder), environment) | {"RAY_TMPDIR": folder}
        own |= {"RAY_health_check_period_ms": "200", "RAY_raylet_report_resources_period_milliseconds": "100"}
        own.pop("CUDA_VISIBLE_DEVICES", None)
        command = [sys.executable, "-m", "tests.end_to_end.seats_on_nodes"]
        done = subprocess.run(command, env=own, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.partition("seen ")[2].splitlines()[0])


def test_a_group_without_room_holds_nothing_and_asks_for_every_seat(seen):
    assert seen["waiting"] == [["PENDING", 6]]


def test_it_can_settle_for_the_room_that_there_is(seen):
    assert seen["settled"] == "AAAA--"


def test_each_stage_gets_a_node_and_nothing_else_stays_held(seen):
    assert seen["arranged"] in ("AAABBB", "BBBAAA")
    assert seen["held"] == [["CREATED", 6]]


def test_a_lost_stage_moves_whole_and_the_other_stays(seen):
    assert seen["after a loss"] == seen["arranged"].replace("B", "C")


def test_a_retired_seat_keeps_its_gpu_out_of_use_and_takes_another_on_its_node(seen):
    before, after, held = seen["retired"]
    assert before == after and held == [["CREATED", 1]] * 2


def test_a_stage_is_split_if_there_is_no_other_room(seen):
    assert seen["crowded"] in ("AAAACC", "AAACCA", "CCCAAC", "CCCCAA")


@pytest.mark.parametrize(
    ("nodes", "stage_size", "ordered"),
    [("BABABA", 3, "AAABBB"), ("ABBBBA", 3, "BBBAAB"), ("CABCAB", 1, "AABBCC"), ("ABCDABCD", 4, "AABBCCDD")],
)
def test_bundles_in_any_order_are_dealt_to_stages_by_node(nodes, stage_size, ordered):
    order = order_by_stage(list(nodes), stage_size, {})
    assert sorted(order) == list(range(len(nodes)))
    assert "".join(nodes[index] for index in order) == ordered


@pytest.mark.parametrize(
    ("nodes", "homes", "ordered"),
    [
        ("AABB", {"B": [0]}, "BBAA"),
        ("AABB", {"A": [1]}, "BBAA"),
        ("AAAABB", {"A": [0, 2], "B": [0]}, "AABBAA"),
        ("ABCC", {"A": [0], "C": [1, 5]}, "ABCC"),
    ],
)
def test_a_node_gets_the_stages_that_it_had(nodes, homes, ordered):
    order = order_by_stage(list(nodes), 2, homes)
    assert sorted(order) == list(range(len(nodes)))
    assert "".join(nodes[index] for index in order) == ordered
