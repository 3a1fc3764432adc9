"""The built wheel, run from another folder: over gloo, behind TLS and so Serve's Python proxy, then SIGTERM."""

import os
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from lockstep.deploy.commands.demo import FALLBACK_FOLDER
from lockstep.v1 import inference_pb2 as pb
from tests import hub
from tests.certificates import write_certificate
from tests.end_to_end.checks import largest_logprob_error, wait_until_idle
from tests.end_to_end.grpc_client import GrpcClient, code_of
from tests.oracle import SMOLLM, chat_model
from tests.server import Server, is_running, wait_for
from tests.streams import Stream

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("cluster", "deploy", "workers")
GRPC = GrpcClient()
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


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
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("elsewhere"))[0]


@pytest.fixture(scope="module")
def server(installed, environment, certificate):
    path = environment["PYTHONPATH"].split(os.pathsep)[0] + os.pathsep + str(installed)
    server = Server(
        *f"{chat_model()} -tp 2 --dtype float32 --collective gloo --grpc-port {GRPC.port} --root-path /llm".split(),
        *([] if chat_model() == SMOLLM else ["--chat-template", str(FALLBACK_FOLDER / "chat_template.jinja")]),
        *("--ssl-certfile", certificate.name, "--ssl-keyfile", certificate.with_suffix(".key").name),
        command=[str(installed / "bin" / "lockstep")],
        environment=environment | {"PYTHONPATH": path},
        folder=certificate.parent,
    )
    server.url, trusted = server.url.replace("http:", "https:"), ssl.create_default_context(cafile=certificate)
    server.http = httpx.Client(base_url=f"{server.url}/llm", timeout=180, trust_env=False, verify=trusted)
    with server:
        yield server


def test_the_wheel_holds_every_module(installed):
    def modules(root):
        return {path.relative_to(root) for name in PACKAGES for path in (root / name).rglob("*.py")}

    assert modules(installed) == modules(CHECKOUT)
    assert (installed / pb.DESCRIPTOR.name).is_file()


def test_logprobs_over_gloo_and_serves_python_proxy_are_those_of_transformers(server):
    assert server.groups()[0]["collective"] == "gloo"
    assert not [process for process in server.processes() if "haproxy" in process.name().lower()]
    assert largest_logprob_error(server, chat_model()) < 0.002


def test_the_port_speaks_only_tls_and_the_log_says_that_grpc_does_not(server):
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https:", "http:") + "/health", trust_env=False)
    assert f"gRPC on port {GRPC.port} is not encrypted" in server.log


def test_the_status_command_checks_the_certificate(server, certificate, environment):
    def status(**variables):
        command = [sys.executable, "-m", "lockstep", "status", "--url", f"{server.url}/llm"]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    assert "SSL_CERT_FILE" in status().stderr
    assert server.groups()[0]["id"] in status(SSL_CERT_FILE=str(certificate)).stdout


def test_a_chat_model_answers_a_question_over_grpc(server):
    hub.require(SMOLLM)
    assert "Paris" in GRPC.Chat(pb.ChatRequest(messages=QUESTION, temperature=0, max_tokens=8)).text


def test_a_grpc_chat_answers_as_over_http_and_its_deadline_frees_its_blocks(server):
    asked = {"messages": QUESTION, "temperature": 0, "max_tokens": 4}
    (choice,) = server.http.post("/v1/chat/completions", json=asked).json()["choices"]
    assert GRPC.Chat(pb.ChatRequest(**asked)).text == choice["message"]["content"] != ""
    endless = pb.ChatRequest(messages=QUESTION, ignore_eos=True)
    assert code_of(GRPC.Chat, endless, timeout=0.5) == "DEADLINE_EXCEEDED"
    next(stream := GRPC.ChatStream(endless))
    stream.cancel()
    wait_until_idle(server)


def test_sigterm_fails_readiness_first_and_lets_a_stream_finish(server):
    processes = server.processes()
    stream = Stream(server.http, {"prompt": "Once", "max_tokens": 40, "ignore_eos": True})
    next(replies := GRPC.GenerateStream(pb.GenerateRequest(prompt="Once", max_tokens=40, ignore_eos=True)))
    wait_for(lambda: stream.arrivals, "a token")
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: server.status("/ready") == 503, "readiness to fail")
    assert stream.is_alive()
    assert server.http.post("/v1/completions", json={"prompt": "Too late"}).status_code == 503
    assert code_of(GRPC.GenerateStream, pb.GenerateRequest(prompt="Too late")) == "UNAVAILABLE"
    assert list(replies)[-1].usage.completion_tokens == 40
    assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 40)
    assert server.process.wait(60) == 0
    assert not list(filter(is_running, processes))
