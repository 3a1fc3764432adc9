"""One group of three ranks on a cluster that loses and gains nodes. The tests go on from each other's state."""

import psutil
import pytest

from tests.end_to_end import paced_runner
from tests.end_to_end.checks import eight_requests, stream_through
from tests.end_to_end.nodes import Nodes
from tests.server import Server, is_running, wait_for
from tests.streams import Stream

GROUP = f"-tp 3 --threads-per-rank 1 --runner-cls {paced_runner.NAME}"
REQUESTS = eight_requests(max_tokens=24)


@pytest.fixture(scope="module")
def nodes(environment):
    nodes = Nodes(environment)
    try:
        nodes.add()
        nodes.add()
        yield nodes
    finally:
        nodes.close()


@pytest.fixture(scope="module")
def server(nodes, tiny_model):
    """Its third node joins only once it is waiting for one."""
    flags = f"--address {nodes.address} --min-tensor-parallel-size 2 --reshard-delay 10"
    server = Server(tiny_model, *GROUP.split(), *flags.split(), environment=nodes.environment)
    wait_for(lambda: server.status("/health") == 200 and server.groups(), "the server to be loading", 120)
    assert (server.groups()[0]["state"], server.status("/ready")) == ("loading", 503)
    nodes.add()
    with server:
        yield server
        print(server.log)


@pytest.fixture(scope="module")
def expected(server):
    return stream_through(server, REQUESTS)


def rank_pids(server):
    return [rank["pid"] for rank in server.ready_group()["ranks"]]


def rank_away_from_the_controller(nodes, server):
    controller_node = nodes.raylet_of(server.ready_group()["controller_pid"])
    return next(pid for pid in rank_pids(server) if nodes.raylet_of(pid) != controller_node)


def node_with_the_controller_and_a_rank(nodes, server):
    """Serve puts each new controller on another node, so one on the head is killed."""
    for _ in range(4):
        group = server.ready_group()
        if (node := nodes.raylet_of(group["controller_pid"])) != nodes.raylets[0]:
            return node
        psutil.Process(group["controller_pid"]).kill()
        wait_for(lambda: server.ready_group()["id"] != group["id"], "a new controller")  # noqa: B023
    raise AssertionError("every controller was put on the head")


def assert_all_finished(outcomes):
    """On another number of ranks the text may differ, but it has no gap or repeat."""
    for (done, error, _, tokens, reasons), body in zip(outcomes, REQUESTS, strict=True):
        assert (done, error, len(reasons)) == (True, None, body.get("n", 1))
        assert all(len(tokens[index]) == body["max_tokens"] for index, reason in reasons if reason == "length")


def test_too_few_slots_is_a_bounded_wait_and_then_the_numbers(nodes, tiny_model):
    flags = f"--address {nodes.address} --placement-timeout 2"
    with pytest.raises(RuntimeError, match="status 1") as failure:
        Server(tiny_model, *GROUP.split(), *flags.split(), environment=nodes.environment).__enter__()
    last_line = failure.value.__notes__[0].strip().splitlines()[-1]
    assert last_line.startswith("lockstep: could not start")
    assert "the group needs 3 CPUs, and the Ray cluster has 2" in last_line


def test_two_stages_on_two_nodes_outlive_the_loss_of_one_and_then_keep_their_nodes(nodes, tiny_model):
    def replace_a_node():
        nodes.remove(nodes.raylet_of(victim))
        nodes.add()

    flags = f"--address {nodes.address} -pp 2 --threads-per-rank 1 --runner-cls {paced_runner.NAME}"
    with Server(tiny_model, *flags.split(), environment=nodes.environment) as server:
        before, victim = rank_pids(server), rank_away_from_the_controller(nodes, server)
        assert [rank["stage"] for rank in server.ready_group()["ranks"]] == [0, 1]
        assert len({nodes.raylet_of(pid) for pid in before}) == 2
        expected = stream_through(server, REQUESTS)
        assert stream_through(server, REQUESTS, replace_a_node) == expected
        assert_all_finished(expected)
        assert set(before) - set(rank_pids(server)) == {victim}

        lost = server.ready_group()
        psutil.Process(lost["controller_pid"]).kill()
        wait_for(lambda: server.ready_group()["id"] != lost["id"], "a new controller")
        assert [rank["weights_kept"] for rank in server.ready_group()["ranks"]] == [True, True]


def test_a_node_that_joins_late_completes_the_group(nodes, server, expected):
    assert server.ready_group()["collective"] == "gloo"
    assert len({nodes.raylet_of(pid) for pid in rank_pids(server)}) == 3
    assert all(done and error is None for done, error, *_ in expected)


def test_with_no_room_for_the_whole_group_a_new_controller_settles_for_two_ranks_and_later_three(
    nodes, server, expected
):
    node = node_with_the_controller_and_a_rank(nodes, server)
    before = server.ready_group()
    assert_all_finished(stream_through(server, REQUESTS, lambda: nodes.remove(node)))
    assert (len(rank_pids(server)), server.ready_group()["id"] != before["id"]) == (2, True)

    nodes.add()
    wait_for(lambda: len(rank_pids(server)) == 3, "the group to grow back", 120)
    assert stream_through(server, REQUESTS) == expected


def test_with_room_elsewhere_the_loss_of_a_ranks_node_changes_no_stream(nodes, server, expected):
    nodes.add()
    before, victim = rank_pids(server), rank_away_from_the_controller(nodes, server)
    assert stream_through(server, REQUESTS, lambda: nodes.remove(nodes.raylet_of(victim))) == expected
    assert (set(before) - set(rank_pids(server)), len(rank_pids(server))) == ({victim}, 3)


def test_with_no_room_three_ranks_become_two_and_keep_their_processes(nodes, server):
    before, victim = rank_pids(server), rank_away_from_the_controller(nodes, server)
    assert_all_finished(stream_through(server, REQUESTS, lambda: nodes.remove(nodes.raylet_of(victim))))
    assert rank_pids(server) == [pid for pid in before if pid != victim]


def test_losing_the_head_cuts_streams_ends_the_command_and_frees_every_device(nodes, server):
    ranks = [psutil.Process(pid) for pid in rank_pids(server)]
    stream = Stream(server.http, {"prompt": "A", "max_tokens": 1000, "ignore_eos": True})
    wait_for(lambda: stream.arrivals, "a token")
    nodes.remove_head()
    assert not stream.wait().done
    assert server.process.wait(150) != 0
    wait_for(lambda: not any(map(is_running, ranks)), "the ranks to exit", 150)
