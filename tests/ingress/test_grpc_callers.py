"""Whom gRPC serves, on a port that is open on every interface as Serve's are, in a network namespace of its own."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import grpc

from lockstep.cluster.ingress.grpc.service import Inference
from lockstep.cluster.ingress.preparer import Preparer
from lockstep.v1 import inference_pb2 as pb
from lockstep.v1.inference_pb2_grpc import InferenceStub, add_InferenceServicer_to_server
from tests.end_to_end.two_hosts import NEAR, two_hosts
from tests.ingress.scripted import ScriptedSource
from tests.ingress.serving import config_for
from tests.programs import require

OTHER = "198.51.100.1"
CALLED = ["127.0.0.1", NEAR, OTHER]
CASES = [
    ({"host": "127.0.0.1"}, ["127.0.0.1"]),
    ({"host": NEAR}, ["127.0.0.1", NEAR]),
    ({"host": "0.0.0.0"}, CALLED),
    ({"host": "0.0.0.0", "has_tls": True}, ["127.0.0.1"]),
]


async def served_addresses(folder, settings, keys=("key",)):
    """Return the addresses at which a call is answered, and the salts of those calls."""
    server, source, served = grpc.aio.server(), ScriptedSource(), []
    preparer = Preparer.of_one_model(config_for(folder, api_keys=keys, **settings), source)
    add_InferenceServicer_to_server(Inference(preparer), server)
    port = server.add_insecure_port("[::]:0")
    await server.start()
    for address in CALLED:
        async with grpc.aio.insecure_channel(f"{address}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            for key in keys:
                request, metadata = pb.GenerateRequest(prompt="Hello"), [("authorization", f"Bearer {key}")]
                code = await InferenceStub(channel).Generate(request, metadata=metadata, timeout=30).code()
                assert code.name in ("OK", "PERMISSION_DENIED")
        served += [address] * (code.name == "OK")
    await server.stop(None)
    return served, {request.cache_salt for request in source.requests}


async def report(folder):
    served = [(await served_addresses(folder, settings))[0] for settings, _ in CASES]
    _, salts = await served_addresses(folder, {}, ["one", "two"])
    print(json.dumps([served, len(salts)]))


def test_grpc_serves_only_those_who_could_reach_http_and_keeps_keys_apart(folders):
    with two_hosts():
        subprocess.run([require("ip"), "address", "add", f"{OTHER}/24", "dev", "cable"], check=True)
        command = [sys.executable, "-m", "tests.ingress.test_grpc_callers", folders["pieces"]]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[served for _, served in CASES], 2]


if __name__ == "__main__":
    asyncio.run(report(Path(sys.argv[1])))
