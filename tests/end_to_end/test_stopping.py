"""SIGTERM at each stage of a start. `test_private_server.py` ends by sending it to a server that has started."""

import os
import signal
import sys

import psutil

from tests import oracle
from tests.end_to_end.checks import Stream
from tests.server import Server, is_running, wait_for

ARGUMENTS = f"{oracle.DISTILGPT2} -tp 2"
STILL_DEPLOYING = """
import sys, time
from lockstep.deploy.commands import cli, serve
deploy = serve._deploy
serve._deploy = lambda *arguments: (deploy(*arguments), time.sleep(600))
sys.exit(cli.main())
"""


def test_sigterm_drains_a_group_that_serves_before_the_deployment_has_finished(environment):
    """As when one of two groups has loaded, and Serve is waiting for the other."""
    with Server(oracle.DISTILGPT2, command=[sys.executable, "-c", STILL_DEPLOYING], environment=environment) as server:
        stream = Stream(server.http, {"prompt": "Once", "max_tokens": 400, "ignore_eos": True})
        wait_for(lambda: stream.arrivals, "a token")
        server.process.send_signal(signal.SIGTERM)
        assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 400)
        assert server.process.wait(60) == 0, server.log


def children_named(server, name):
    try:
        return [process for process in server.processes() if process.name().startswith(name)]
    except psutil.NoSuchProcess:
        return []


def test_sigterm_while_ray_starts_is_a_clean_stop(environment):
    server = Server(*ARGUMENTS.split(), environment=environment)
    try:
        wait_for(lambda: children_named(server, "gcs_server"), "Ray to begin starting", 120)
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
        assert not list(filter(is_running, processes))
        assert "Traceback" not in server.log, server.log
    finally:
        server.__exit__()


def test_sigterm_while_the_ranks_load_is_a_clean_stop_that_does_not_wait_for_them(environment):
    server = Server(*ARGUMENTS.split(), environment=environment)
    try:
        for rank in wait_for(lambda: children_named(server, "ray::Worker"), "a rank", 180):
            rank.suspend()
        processes = server.processes()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
        assert not list(filter(is_running, processes))
        assert "Traceback" not in server.log and "draining" not in server.log, server.log
    finally:
        server.__exit__()
