"""A server on loopback with two keys, as its own clients, another user and another host find it. Then SIGTERM."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import oracle
from tests.end_to_end.grpc_client import GrpcClient
from tests.end_to_end.two_hosts import FAR, NEAR, two_hosts
from tests.server import Server, is_running, wait_for
from tests.streams import Stream

KEYS = ["first-secret", "second-secret"]
GRPC = GrpcClient()
CALLER = """
import json, sys, grpc, httpx
from lockstep.v1 import inference_pb2 as pb, inference_pb2_grpc as stubs

def call(address, key):
    stub = stubs.InferenceStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    for method, request in [(stub.Generate, pb.GenerateRequest(prompt="A")), (stub.ListModels, pb.ListModelsRequest())]:
        try:
            method(request, metadata=[("authorization", key)], timeout=30)
            yield "OK"
        except grpc.RpcError as error:
            yield error.code().name
    try:
        yield httpx.get(f"http://{address}/v1/models", headers={"authorization": key}, trust_env=False).status_code
    except httpx.TransportError:
        pass

print(json.dumps([outcome for address in sys.argv[2:] for outcome in call(address, f"Bearer {sys.argv[1]}")]))
"""


@pytest.fixture(scope="module")
def far():
    with two_hosts() as far:
        yield far


@pytest.fixture(scope="module")
def server(environment, far):
    flags = f"{oracle.DISTILGPT2} -tp 2 --grpc-port {GRPC.port} --api-key {KEYS[1]}"
    with Server(*flags.split(), environment=environment | {"OWN_HOSTS": f"{NEAR} {FAR}"}, api_key=KEYS[0]) as server:
        yield server
        print(server.log)


def call(prefix, addresses):
    """In a process of its own, since gRPC's threads in this one may be in another network namespace."""
    command = [*prefix, sys.executable, "-c", CALLER, KEYS[0], *addresses]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_a_prompt_is_cached_only_for_the_key_that_sent_it(server):
    def cached_tokens(key):
        body, headers = {"prompt": list(range(100)), "max_tokens": 1}, {"authorization": f"Bearer {key}"}
        usage = server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) for key in KEYS * 2] == [0, 0, 96, 96]


def test_no_port_serves_another_host_even_with_the_key(server, far):
    assert call([], [f"127.0.0.1:{GRPC.port}"]) == ["OK", "OK"]
    sockets = [each for process in server.processes() for each in process.net_connections("tcp")]
    ports = {each.laddr.port for each in sockets if each.status == "LISTEN" and each.laddr.ip in ("0.0.0.0", "::")}
    outcomes = call(far, [f"{NEAR}:{port}" for port in ports])
    assert not {"OK", 200} & set(outcomes)
    assert outcomes.count("PERMISSION_DENIED") == 4  # Both calls, at the ingress and at Serve's fallback proxy.


def test_rays_folder_is_private_and_no_log_holds_a_key(server):
    folder = Path(psutil.Process(server.ready_group()["controller_pid"]).environ()["HOME"])
    assert any(path.is_socket() for path in folder.glob("*/haproxy.a"))
    assert folder.stat().st_mode & 0o777 == 0o700
    logs = [path.read_bytes() for path in folder.rglob("logs/**/*") if path.is_file()]
    assert logs and not any(key.encode() in log for key in KEYS for log in [*logs, server.log.encode()])


def test_sigterm_to_the_process_group_drains_and_reports_no_failure(server):
    """That is how `timeout` and a shell's `kill %1` send it."""
    processes = server.processes()
    stream = Stream(server.http, {"prompt": "Once", "max_tokens": 400, "ignore_eos": True})
    wait_for(lambda: stream.arrivals, "a token")
    os.killpg(server.process.pid, signal.SIGTERM)
    assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 400)
    assert server.process.wait(60) == 0
    assert not list(filter(is_running, processes))
    assert not [word for word in ("ERROR", "WARNING", "Traceback", "died") if word in server.log], server.log
