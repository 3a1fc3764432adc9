"""A `ray start` head in HAProxy mode: jobs, then `serve deploy`. The tests go on from each other's state."""

import json
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from lockstep.v1.inference_pb2 import GenerateRequest
from tests import faulty_runner
from tests.end_to_end import paced_runner
from tests.end_to_end.checks import complete, eight_requests, stream_through
from tests.end_to_end.grpc_client import GrpcClient
from tests.end_to_end.installing import write_users_modules
from tests.end_to_end.nginx import READ_TIMEOUT_S, nginx_before
from tests.end_to_end.ray_cluster import RayCluster
from tests.helm.rendering import render, serve_config
from tests.oracle import DISTILGPT2, SMOLLM, chat_model
from tests.server import Client, free_port, wait_for
from tests.streams import Stream

CHECKOUT = Path(__file__).parents[2]
REQUESTS = eight_requests(max_tokens=24)
GRPC = GrpcClient()
LONG = {"prompt": "Once", "max_tokens": 100, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(environment):
    with RayCluster(environment, haproxy=True) as cluster:
        cluster.start_head(cpus=5)
        yield cluster


def ready_ids(client):
    return {group["id"] for group in client.groups() if group["state"] == "ready"}


@contextmanager
def steady_load(client, expected):
    """Send the eight requests over and over. Every one must give what it gave before."""
    stopping, rounds = threading.Event(), []

    def run():
        while not stopping.is_set():
            rounds.append(stream_through(client, REQUESTS))

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
    assert len(rounds) > 1
    assert [outcomes for outcomes in rounds if outcomes != expected] == []


class TestAJobBehindNginx:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, cluster):
        flags = f"{DISTILGPT2} -dp 2 --api-server-count 2 --threads-per-rank 1 --runner-cls {faulty_runner.NAME}"
        with cluster.serve_as_job("serving", f"{flags} --step-timeout {READ_TIMEOUT_S + 1}") as server:
            wait_for(lambda: "serving distilbert" in server.log and len(ready_ids(server)) == 2, "both groups", 120)
            yield server
            print(server.log)

    @pytest.fixture(scope="class")
    @classmethod
    def balancer(cls, job, tmp_path_factory):
        with nginx_before(job.url, tmp_path_factory.mktemp("nginx")) as client:
            yield client

    def test_the_cluster_takes_no_job_without_its_token(self, cluster):
        assert httpx.post(f"{cluster.url}/api/jobs/", json={"entrypoint": "true"}, trust_env=False).status_code == 401

    def test_a_token_gets_through_nginx_before_the_next_is_made(self, balancer):
        stream = Stream(balancer.http, {"prompt": "A", "max_tokens": 2, "seed": faulty_runner.SLOW, "ignore_eos": True})
        wait_for(lambda: stream.arrivals, "a token")
        assert sum(group["running"] for group in balancer.groups()) == 1
        assert stream.wait().done

    def test_haproxy_gives_the_streams_of_before_a_reload_an_hour(self, cluster, job):
        (configuration,) = cluster.folder.glob("*/haproxy.cfg")
        assert "hard-stop-after 3600s" in configuration.read_text()

    def test_a_second_server_is_refused(self, cluster, job):
        command = ["lockstep", "serve", DISTILGPT2, "--port", str(httpx.URL(job.url).port)]
        done = subprocess.run([*cluster.submission("second"), *command], env=cluster.environment, capture_output=True)
        assert (done.returncode, b"already has a lockstep server" in done.stdout) == (1, True)

    def test_killing_a_group_loses_no_stream_and_shows_in_the_jobs_log(self, job, balancer):
        steps = {group["id"]: group["steps"] for group in balancer.groups()}
        expected = stream_through(balancer, REQUESTS)
        assert all(group["steps"] > steps[group["id"]] for group in balancer.groups())
        victim = balancer.ready_group()

        def kill():
            for pid in [victim["controller_pid"], *(rank["pid"] for rank in victim["ranks"])]:
                psutil.Process(pid).kill()

        assert stream_through(balancer, REQUESTS, kill) == expected
        wait_for(lambda: f"the controller of group {victim['id']}" in job.log, "a line in the job's log")

    def test_either_ingress_reports_every_group_and_a_request_is_logged_by_its_id_alone(self, job):
        response = job.http.post("/v1/completions", json={"prompt": "Confidential"}, headers={"x-request-id": "mine"})
        assert response.headers.get_list("x-request-id") == ["mine"]
        wait_for(lambda: "x_request_id=mine " in job.log and len(ready_ids(job)) == 2, "the line, and both groups")
        assert "Confidential" not in job.log
        for _ in range(4):
            totals = [line for line in job.http.get("/metrics").text.splitlines() if "generation_tokens_total{" in line]
            assert {line.split('engine="')[1].split('"')[0] for line in totals} == ready_ids(job)

    def test_a_pause_longer_than_the_read_timeout_loses_no_stream(self, balancer):
        expected = Stream(balancer.http, LONG).wait().outcome
        stream = Stream(balancer.http, LONG)
        busy = wait_for(lambda: stream.arrivals and [g for g in balancer.groups() if g["running"]], "a busy group")
        psutil.Process(busy[0]["ranks"][0]["pid"]).suspend()
        assert stream.wait().outcome == expected
        assert stream.longest_pause_s() > READ_TIMEOUT_S

    def test_stopping_the_job_drains_past_rays_sigkill_and_frees_everything(self, cluster, job, balancer):
        stream = Stream(balancer.http, {"prompt": "A", "max_tokens": 6, "seed": faulty_runner.SLOW, "ignore_eos": True})
        wait_for(lambda: stream.arrivals, "a token")
        assert cluster.named("bin/lockstep")
        cluster.run("ray", "job", "stop", f"--address={cluster.url}", "serving")
        assert (cluster.named("bin/lockstep"), stream.is_alive()) == ([], True)
        assert {job.status("/ready") for _ in range(6)} == {503}
        assert (stream.wait().done, stream.error, len(stream.tokens[0])) == (True, None, 6)
        cluster.wait_until_freed()


def test_a_batch_runs_as_a_job_from_a_folder_with_the_users_own_modules(cluster, tmp_path, tmp_path_factory):
    rows = [
        {"custom_id": str(index), "method": "POST", "url": "/v1/completions", "body": body}
        for index, body in enumerate(REQUESTS)
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["lockstep", "batch", DISTILGPT2, "-tp", "2", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    submission = cluster.submission("batch", f"--working-dir={write_users_modules(tmp_path_factory.mktemp('user'))}")
    with subprocess.Popen([*submission, *command], env=cluster.environment) as job:
        wait_for(lambda: len(cluster.named("ray::Worker")) == 2, "two ranks as actors", 120)
    assert job.returncode == 0
    answers = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    statuses = {answer["custom_id"]: answer["response"]["status_code"] for answer in answers}
    assert statuses == {row["custom_id"]: 200 for row in rows}
    cluster.wait_until_freed()


def test_a_batch_job_refuses_an_output_in_its_working_folder(cluster, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "A"}}')
    submission = cluster.submission("doomed", f"--working-dir={tmp_path}")
    command = ["lockstep", "batch", DISTILGPT2, "-i", "in.jsonl", "-o", "out.jsonl"]
    done = subprocess.run([*submission, *command], env=cluster.environment, capture_output=True)
    assert (done.returncode, b"a folder that Ray deletes" in done.stdout) == (1, True)


class TestServeDeploy:
    @pytest.fixture(scope="class")
    @classmethod
    def port(cls):
        return free_port()

    @pytest.fixture(scope="class")
    @classmethod
    def deploy(cls, cluster, port):
        def deploy(config, **settings):
            config["http_options"] |= {"host": "127.0.0.1", "port": port}
            config["applications"][0]["args"] |= settings
            (cluster.folder / "serve.yaml").write_text(yaml.safe_dump(config))
            cluster.run("serve", "deploy", f"--address={cluster.url}", cluster.folder / "serve.yaml")

        return deploy

    @pytest.fixture(scope="class")
    @classmethod
    def update(cls, deploy, tiny_model):
        """Deploy the file in `deploy/`, with two small groups."""
        small = {"model": tiny_model, "tensor-parallel-size": 1, "data-parallel-size": 2, "threads-per-rank": 1}
        small["runner-cls"] = paced_runner.NAME
        path = CHECKOUT / "deploy" / "serve.yaml"
        return lambda **settings: deploy(yaml.safe_load(path.read_text()), **small | settings)

    @pytest.fixture(scope="class")
    @classmethod
    def balancer(cls, deploy, port, tmp_path_factory):
        with nginx_before(f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("nginx")) as client:
            config = serve_config(render("cpu", {"grpc": {"enabled": True}}))
            config["grpc_options"]["port"] = GRPC.port
            assert config["applications"][0]["args"]["model"] == SMOLLM
            deploy(config, model=chat_model(), **{"grpc-port": GRPC.port})
            wait_for(lambda: Client(f"http://127.0.0.1:{port}").status("/ready") == 200, "/ready", 180)
            yield client

    def test_the_charts_cpu_example_answers(self, balancer):
        body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
        reply = complete(balancer, **body)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (chat_model(), 4)
        assert reply["model"] != SMOLLM or "Paris" in reply["choices"][0]["text"]
        assert GRPC.Generate(GenerateRequest(**body)).text == reply["choices"][0]["text"]

    def test_an_update_to_another_model_fails_no_request(self, balancer, update, tiny_model):
        update()
        models = []
        while not models or models[-1] != tiny_model or len(ready_ids(balancer)) < 2:
            models.append(complete(balancer, prompt="A", max_tokens=8, ignore_eos=True)["model"])
        assert models[0] == chat_model()

    def test_a_rolling_update_under_load_changes_no_stream(self, balancer, update):
        old = ready_ids(balancer)

        def is_replaced():
            groups = balancer.groups()
            return len(groups) >= 2 and all(g["state"] == "ready" and g["id"] not in old for g in groups)

        with steady_load(balancer, stream_through(balancer, REQUESTS)):
            update(max_data_parallel_size=3, max_num_seqs=8, upscale_delay=3, downscale_delay=3)
            wait_for(is_replaced, "every group to be replaced", 180)

    def test_load_adds_a_group_and_idleness_removes_it(self, cluster, balancer):
        crowd = [Stream(balancer.http, LONG | {"n": 500}) for _ in range(2)]
        try:
            wait_for(lambda: len(ready_ids(balancer)) == 3, "a third group", 120)
        finally:
            for stream in crowd:
                stream.leave()
        wait_for(lambda: len(balancer.groups()) == len(cluster.named("ray::Worker")) == 2, "two groups again", 120)
