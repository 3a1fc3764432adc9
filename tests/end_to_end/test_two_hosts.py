"""One group over two hosts that have only the dependencies, as a job with --working-dir, and without HAProxy."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import oracle
from tests.end_to_end.checks import largest_logprob_error
from tests.end_to_end.ray_cluster import RayCluster
from tests.end_to_end.two_hosts import FAR, NEAR, two_hosts
from tests.server import wait_for
from tests.streams import Stream

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster(environment):
    bare = {"PYTHONPATH": str(Path(__file__).with_name("offline")), "UNINSTALLED": "1", "OWN_HOSTS": f"{NEAR} {FAR}"}
    with two_hosts() as far, RayCluster(environment | bare, haproxy=False) as cluster:
        cluster.start_head(1, NEAR)
        cluster.start_node(far, FAR)
        yield cluster


@pytest.fixture(scope="module")
def server(cluster):
    flags, command = f"{oracle.DISTILGPT2} -tp 2 --dtype float32", ["python", "-m", "lockstep"]
    with cluster.serve_as_job("serving", flags, command, [f"--working-dir={CHECKOUT}"]) as server:
        yield server
        print(server.log)


def test_the_nodes_do_not_have_lockstep(cluster):
    command = [sys.executable, "-c", "import lockstep"]
    attempt = subprocess.run(command, env=cluster.environment, cwd=cluster.folder, capture_output=True, text=True)
    assert "No module named 'lockstep'" in attempt.stderr


def test_a_group_spans_the_hosts_and_has_the_logprobs_of_transformers(server):
    assert {rank["node"] for rank in server.ready_group()["ranks"]} == {NEAR, FAR}
    assert largest_logprob_error(server, oracle.DISTILGPT2) < 0.002


def test_a_driver_that_is_killed_drains_and_frees_everything(cluster, server):
    stream = Stream(server.http, {"prompt": "A", "max_tokens": 100, "ignore_eos": True})
    wait_for(lambda: stream.arrivals, "a token")
    for driver in cluster.named("python -m lockstep serve"):
        driver.kill()
    assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 100)
    cluster.wait_until_freed()
