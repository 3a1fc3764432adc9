"""The built wheel, run from another folder: SmolLM2 over gloo, and then SIGTERM."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.server import Server, is_running, wait_for
from benchmarks.streams import Stream
from tests.end_to_end.checks import largest_logprob_error
from tests.oracle import SMOLLM

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("cluster", "deploy", "workers")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in PACKAGES:
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", target]
    subprocess.run([*pip, *source.glob("dist/*.whl")], check=True)
    return target


@pytest.fixture(scope="module")
def server(installed, environment, tmp_path_factory):
    path = environment["PYTHONPATH"].split(os.pathsep)[0] + os.pathsep + str(installed)
    with Server(
        *f"{SMOLLM} -tp 2 --dtype float32 --collective gloo".split(),
        command=[str(installed / "bin" / "lockstep")],
        environment=environment | {"PYTHONPATH": path, "RAY_SERVE_ENABLE_HA_PROXY": "0"},
        folder=tmp_path_factory.mktemp("elsewhere"),
    ) as server:
        yield server


def test_the_wheel_holds_every_module(installed):
    def modules(root):
        return {path.relative_to(root) for name in PACKAGES for path in (root / name).rglob("*.py")}

    assert modules(installed) == modules(CHECKOUT)


def test_logprobs_over_gloo_and_serves_python_proxy_are_those_of_transformers(server):
    assert server.groups()[0]["collective"] == "gloo"
    assert not [process for process in server.processes() if "haproxy" in process.name().lower()]
    assert largest_logprob_error(server, SMOLLM) < 0.002


def test_sigterm_fails_readiness_first_and_lets_a_stream_finish(server):
    processes = server.processes()
    stream = Stream(server.http, {"prompt": "Once", "max_tokens": 40, "ignore_eos": True})
    wait_for(lambda: stream.arrivals, "a token")
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: server.status("/ready") == 503, "readiness to fail")
    assert stream.is_alive()
    assert server.http.post("/v1/completions", json={"prompt": "Too late"}).status_code == 503
    assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 40)
    assert server.process.wait(60) == 0
    assert not list(filter(is_running, processes))
