"""Keys and groups through a real `serve deploy`, in HAProxy mode. The tests go on from each other's state."""

import re
import subprocess
import threading
from pathlib import Path

import pytest
import yaml

from lockstep.cluster.ingress.grpc import SERVICER_FUNCTIONS
from lockstep.v1.inference_pb2 import ListModelsRequest
from tests.end_to_end import paced_runner
from tests.end_to_end.grpc_client import GrpcClient, code_of
from tests.end_to_end.ray_cluster import BIN, RayCluster
from tests.server import Client, free_port, wait_for
from tests.streams import Stream

FILE = Path(__file__).parents[2] / "deploy" / "serve.yaml"
COMMON = {"threads-per-rank": 1, "runner-cls": paced_runner.NAME}
KEY, PORT = "the-secret-key", free_port()
OWNER, STRANGER = Client(f"http://127.0.0.1:{PORT}", KEY), Client(f"http://127.0.0.1:{PORT}")
GUEST, GUEST_GRPC = Client(f"http://127.0.0.1:{PORT}", "another-key"), GrpcClient("another-key")


@pytest.fixture(scope="module")
def cluster(environment, tiny_model):
    with RayCluster(environment, haproxy=True) as cluster:
        cluster.model = tiny_model
        cluster.start_head(cpus=2)
        yield cluster


def deploy(cluster, arguments, log_level=None):
    """Wait until Serve has run the builder, and return its message if that failed."""
    config = yaml.safe_load(FILE.read_text())
    config["http_options"]["port"] = PORT
    config["grpc_options"] = {"port": GUEST_GRPC.port, "grpc_servicer_functions": SERVICER_FUNCTIONS}
    config["logging_config"] |= {"log_level": log_level} if log_level else {}
    config["applications"][0]["args"] = COMMON | ({} if "models" in arguments else {"model": cluster.model}) | arguments
    (cluster.folder / "serve.yaml").write_text(yaml.safe_dump(config))
    cluster.run("serve", "deploy", f"--address={cluster.url}", cluster.folder / "serve.yaml")

    def built():
        application = cluster.http.get("/api/serve/applications/").json()["applications"]["lockstep"]
        return application if application["status"] == "DEPLOY_FAILED" or application["deployments"] else None

    application = wait_for(built, "the builder", 180)
    return application["message"] if application["status"] == "DEPLOY_FAILED" else ""


def ingresses(cluster):
    application = cluster.http.get("/api/serve/applications/").json()["applications"]["lockstep"]
    return [replica["pid"] for replica in application["deployments"]["ingress"]["replicas"]]


def logs_with_the_key(cluster):
    logs = [path for path in cluster.folder.glob("ray/session_2*/logs/**/*") if path.is_file()]
    assert logs
    return [path.name for path in logs if KEY.encode() in path.read_bytes()]


def test_a_key_in_the_arguments_is_refused_and_stays_out_of_the_logs(cluster):
    message = deploy(cluster, {"api-key": KEY})
    assert logs_with_the_key(cluster) == []
    assert "`api-key` cannot be in `args`" in message


def test_a_key_from_a_file_guards_the_server_and_ray_neither_logs_nor_shows_it(cluster):
    (cluster.folder / "keys").write_text(KEY)
    assert deploy(cluster, {"api-key-file": str(cluster.folder / "keys")}, "DEBUG") == ""
    wait_for(lambda: OWNER.status("/ready") == 200, "/ready", 180)
    assert (OWNER.status("/v1/models"), STRANGER.status("/v1/models")) == (200, 401)
    assert logs_with_the_key(cluster) == []
    assert KEY not in cluster.http.get("/api/serve/applications/").text


def test_a_new_key_and_a_second_group_restart_nothing_and_end_no_stream(cluster):
    def ranks():
        return {rank["pid"] for group in OWNER.groups() if group["state"] == "ready" for rank in group["ranks"]}

    def keep_streaming():
        while not done.is_set():
            streams.append(Stream(OWNER.http, {"prompt": "Once", "max_tokens": 40, "ignore_eos": True}).wait())

    first_ingresses, first_ranks, streams, done = ingresses(cluster), ranks(), [], threading.Event()
    (client := threading.Thread(target=keep_streaming)).start()
    try:
        (cluster.folder / "keys").write_text(f"{KEY}\nanother-key name=guest\n")
        wait_for(lambda: GUEST.status("/v1/models") == 200, "the new key")
        assert GUEST_GRPC.ListModels(ListModelsRequest()).models
        assert deploy(cluster, {"api-key-file": str(cluster.folder / "keys"), "data-parallel-size": 2}, "DEBUG") == ""
        wait_for(lambda: len(ranks()) == 2, "two groups", 180)
    finally:
        done.set()
        client.join()
    assert (ingresses(cluster), first_ranks < ranks()) == (first_ingresses, True)
    assert {(stream.done, stream.error) for stream in streams} == {(True, None)}


def test_a_removed_key_stops_working(cluster):
    (cluster.folder / "keys").write_text(f"{KEY}\n")
    wait_for(lambda: GUEST.status("/v1/models") == 401, "the key to go")
    assert code_of(GUEST_GRPC.ListModels, ListModelsRequest()) == "UNAUTHENTICATED"
    assert OWNER.status("/v1/models") == 200


def test_haproxys_admin_socket_is_in_a_private_folder(cluster):
    (admin,) = cluster.folder.glob("*/haproxy.a")
    assert admin.parent.stat().st_mode & 0o777 == 0o700


def test_an_update_that_loses_the_key_is_refused_each_time_and_the_old_server_goes_on(cluster):
    for seed in (1, 2):
        assert "this update has none" in deploy(cluster, {"seed": seed})
        assert OWNER.http.post("/v1/completions", json={"prompt": "A", "max_tokens": 1}).status_code == 200
        assert STRANGER.status("/v1/models") == 401


def test_an_update_that_asks_to_be_open_is_made_and_its_new_model_restarts_no_group(cluster):
    def served():
        return {group["model"]: group for group in STRANGER.groups() if group["state"] == "ready"}

    before = {group["id"] for group in OWNER.groups()}
    second = {"model": cluster.model, "served-model-name": "short", "max-model-len": 32}
    assert deploy(cluster, {"allow-keyless": True, "models": [{"model": cluster.model}, second]}) == ""
    wait_for(lambda: STRANGER.status("/cluster") == 200 and len(ingresses(cluster)) == 1, "the open ingress", 180)
    wait_for(lambda: len(served()) == 2, "the new model", 180)
    assert (served()[cluster.model]["id"] in before, served()["short"]["max_model_len"]) == (True, 32)
    body = {"model": "short", "prompt": "Once", "max_tokens": 7, "ignore_eos": True}
    assert Stream(STRANGER.http, body).wait().done
    assert re.findall(r'generation_tokens_total{[^}]*"short"} (.*)', STRANGER.http.get("/metrics").text) == ["7.0"]


CALLER = """
import ray
ray.init(log_to_driver=False)
handle = serve.run(Summarizer.bind(), name="caller", route_prefix=None)
print(repr(handle.whole.remote("Once").result()))
try:
    list(handle.options(stream=True).streamed.remote("It has no chat template"))
except Exception as error:
    print(error.status)
body = {"model": "short", "prompt": "Once", "max_tokens": 9, "temperature": 0, "stream": True}
chunks = serve.get_app_handle("lockstep").options(stream=True).remote(body)
print(repr("".join(chunk["choices"][0]["text"] for chunk in chunks)))
serve.delete("caller")
"""


def test_the_manuals_deployment_gets_replies_and_refusals_through_the_handle(cluster):
    (example,) = re.findall(r"```python\n(.*?)```", (FILE.parents[1] / "docs/deployment.md").read_text(), re.DOTALL)
    whole, status, streamed = cluster.run(
        "python", "-c", example + CALLER.replace("init(", f"init({cluster.address!r}, ")
    ).splitlines()[-3:]
    expected = Stream(STRANGER.http, {"prompt": "Once", "max_tokens": 9, "temperature": 0}).wait().texts[0]
    assert (len(whole) > 2, status, streamed) == (True, "400", repr(expected))


def serve_run(cluster, *arguments):
    """This runs the builder before it connects, so only the replicas can see the cluster. Return what it prints."""
    command = [BIN / "serve", "run", "--non-blocking", "--name=lockstep", f"--address={cluster.address}"]
    command += ["lockstep.deploy.app:build", f"model={cluster.model}", *arguments]
    command += [f"{name}={value}" for name, value in COMMON.items()]
    done = subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=240)
    return done.stdout + done.stderr


def test_a_replica_makes_haproxys_folder_private_where_the_builder_could_not(cluster):
    (admin,) = cluster.folder.glob("*/haproxy.a")
    admin.parent.chmod(0o755)
    output = serve_run(cluster, f"api-key-file={cluster.folder / 'keys'}")
    assert admin.parent.stat().st_mode & 0o777 == 0o700, output
    assert "is ready" in output, output
    wait_for(lambda: STRANGER.status("/v1/models") == 401, "the ingress with a key", 60)


def test_an_ingress_refuses_to_lose_the_key_where_the_builder_could_not(cluster):
    """Serve gives a replica's error to its controller's log, and tells `serve run` only which deployment failed."""
    (log,) = cluster.folder.glob("ray/session_2*/logs/serve/controller_[0-9]*.log")
    before = log.stat().st_size
    assert "Failed to update the deployments ['ingress']" in serve_run(cluster)
    assert b"this update has none" in log.read_bytes()[before:]
    assert STRANGER.status("/v1/models") != 200
