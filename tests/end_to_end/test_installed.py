"""The built wheel, run from a user's folder: over gloo, behind TLS and so Serve's Python proxy, then SIGTERM."""

import os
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
from tests.end_to_end.installing import CHECKOUT, clone, install, write_users_modules
from tests.oracle import SMOLLM, chat_model
from tests.server import Server, is_running, wait_for
from tests.streams import Stream

GRPC = GrpcClient()
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = clone(tmp_path_factory.mktemp("source"))
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--wheel", "--no-isolation", source], check=True)
    return source


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    return install(*source.glob("dist/*.whl"), tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(write_users_modules(tmp_path_factory.mktemp("elsewhere")))[0]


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


def files_in(package):
    found = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    return {path.relative_to(package): path.read_bytes() for path in found if path.suffix != ".pyc"}


def test_the_wheel_holds_every_module_and_page_in_one_package(installed):
    files, packed = files_in(CHECKOUT / "lockstep"), files_in(installed / "lockstep")
    assert {path for path in files if path.suffix == ".py" or "page" in path.parts} <= packed.keys()
    assert (installed / pb.DESCRIPTOR.name).is_file()
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bin", "lockstep"}


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_an_sdist_and_a_git_url_install_what_the_wheel_does(kind, source, installed, tmp_path):
    location = next(source.glob("dist/*.tar.gz")) if kind == "sdist" else f"git+{source.as_uri()}"
    assert files_in(install(location, tmp_path) / "lockstep") == files_in(installed / "lockstep")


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
