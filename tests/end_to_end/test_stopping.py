"""SIGTERM to the server's whole process group, as `timeout` and a shell's `kill %1` send it."""

import os
import signal

import psutil

from tests import oracle
from tests.end_to_end.checks import Stream
from tests.server import Server, is_running, wait_for

ARGUMENTS = f"{oracle.DISTILGPT2} -tp 2"


def test_sigterm_to_the_process_group_drains_and_reports_no_failure(server):
    processes = server.processes()
    stream = Stream(server.http, {"prompt": "Once", "max_tokens": 400, "ignore_eos": True})
    wait_for(lambda: stream.arrivals, "a token")
    os.killpg(server.process.pid, signal.SIGTERM)
    assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 400)
    assert server.process.wait(60) == 0
    assert not list(filter(is_running, processes))
    assert not [word for word in ("ERROR", "WARNING", "Traceback", "died") if word in server.log], server.log


def has_child(server, name):
    try:
        return name in [process.name() for process in server.processes()]
    except psutil.NoSuchProcess:
        return False


def test_sigterm_while_ray_starts_is_a_clean_stop(environment):
    server = Server(*ARGUMENTS.split(), environment=environment)
    try:
        wait_for(lambda: has_child(server, "gcs_server"), "Ray to begin starting", 120)
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(60) == 0, server.log
        assert not list(filter(is_running, processes))
        assert "Traceback" not in server.log, server.log
    finally:
        server.__exit__()
