"""The serving benchmark, against a stand-in server on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.serving import Reply, Workload, main, median_of, read_reply, summarize


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def token(text="a", finish_reason=None):
    return event(choices=[{"text": text, "finish_reason": finish_reason}])


def usage(prompt_tokens, completion_tokens):
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens})


def whole_stream(body):
    return [*[token()] * body["max_tokens"], usage(len(body["prompt"]), body["max_tokens"]), b"data: [DONE]\n\n"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self._admit("/v1/models"):
            self.wfile.write(b'{"data": [{"id": "listed"}]}')

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if self._admit("/v1/completions"):
            server.bodies.append(body)
            server.thinking.append(self)
            server.crowds.append(len(server.thinking))
            time.sleep(server.delay_s)
            server.thinking.remove(self)
            self.wfile.write(b"".join(server.stream(body)))

    def _admit(self, path):
        status = (
            404 if self.path != path else 200 if self.headers["Authorization"] == self.server.authorization else 401
        )
        self.send_response(status)
        self.end_headers()
        return status == 200

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.stream, self.delay_s, self.authorization = whole_stream, 0, None
        self.bodies, self.thinking, self.crowds = [], [], []


@pytest.fixture
def server():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, tmp_path):
    def run(arguments):
        assert main(["--url", server.url, "--json", str(tmp_path / "report.json"), *arguments.split()]) == 0
        return json.loads((tmp_path / "report.json").read_text())["workloads"]

    return run


@pytest.mark.parametrize(
    ("name", "requests", "prompt_tokens", "max_tokens", "sampling"),
    [
        ("single", 3, 32, 128, [0, None, None]),
        ("batch", 32, 64, 96, [0.7, 0.95, 40]),
        ("prefill", 4, 1024, 16, [0, None, None]),
        ("prefix", 16, 800, 32, [0, None, None]),
    ],
)
def test_a_named_workload_sends_what_it_is_known_for(server, run, name, requests, prompt_tokens, max_tokens, sampling):
    median = run(f"{name} --repeats 1")[name]["median"]
    _warm_up, *bodies = server.bodies
    assert len(bodies) == requests
    for body in bodies:
        assert (body["model"], len(body["prompt"]), body["max_tokens"]) == ("listed", prompt_tokens, max_tokens)
        assert [body.get(key) for key in ("temperature", "top_p", "top_k")] == sampling
        assert body["ignore_eos"]
    assert median["output_tokens_per_s"] * median["duration_s"] == pytest.approx(requests * max_tokens)


def test_a_prefix_is_shared_within_a_run_and_never_between_runs(server, run):
    for _ in range(2):
        assert len(run("prefix --repeats 2")["prefix"]["runs"]) == 2
    prompts = [tuple(body["prompt"]) for body in server.bodies if len(body["prompt"]) == 800]
    assert (len(set(prompts)), len({prompt[:768] for prompt in prompts})) == (64, 4)


def test_clients_bound_the_requests_in_flight_and_waiting_for_one_is_not_latency(server, run):
    server.delay_s = 0.15
    median = run("--clients 3 --requests 12 --repeats 1")["custom"]["median"]
    assert max(server.crowds) == 3
    assert 150 <= median["ttft_p50_ms"] < 1000 * median["duration_s"] / 2


def test_an_arrival_rate_spreads_the_requests(run):
    assert run("--requests 30 --rate 60 --seed 0 --repeats 1")["custom"]["median"]["duration_s"] > 0.3


def test_an_arrival_that_waits_for_a_client_counts_the_wait(server, run):
    server.delay_s = 0.05
    assert run("--requests 8 --clients 1 --rate 10000 --repeats 1")["custom"]["median"]["ttft_p99_ms"] > 350


def test_the_key_is_sent_and_a_refusal_fails_the_benchmark(server, capsys):
    server.authorization = "Bearer secret"
    assert main(["--url", f"{server.url}/v1/", "--api-key", "secret", "single"]) == 0
    assert "output tokens/s" in capsys.readouterr().out
    assert main(["--url", server.url, "single"]) == 1
    assert "answered 401" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (lambda body: whole_stream(body | {"max_tokens": min(body["max_tokens"], 127)}), "127 tokens, not 128"),
        (lambda body: [token(), event(error={"message": "a rank died"})], "a rank died"),
        (lambda body: whole_stream(body)[:-2], "without its output or its usage"),
    ],
    ids=["short", "error", "cut"],
)
def test_a_reply_that_is_not_whole_fails_the_benchmark(server, capsys, stream, reason):
    server.stream = stream
    assert main(["--url", server.url, "single"]) == 1
    assert reason in capsys.readouterr().err


def test_a_silent_server_fails_the_benchmark(server, capsys):
    server.delay_s, server.stream = 0.5, lambda body: []
    assert main(["--url", server.url, "--model", "m", "--timeout", "0.05"]) == 1
    assert "Timeout" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["pear", "--clients 0", "--rate -1", "--repeats 0"])
def test_senseless_options_are_refused_before_anything_is_sent(server, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["--url", server.url, *arguments.split()])
    assert server.bodies == []


def test_a_token_is_timed_when_its_line_is_whole_and_other_events_are_not_tokens():
    arrivals = [
        (1, b": keep-alive\n\n" + token()[:9]),
        (2, token()[9:] + token("")),
        (3, token().replace(b"\n", b"\r\n")),
        (4, token("", "length") + usage(5, 3) + b"data: [DONE]\n\n"),
    ]
    assert read_reply(0, arrivals, Workload(output_tokens=3)) == Reply(0, [2, 2, 3], 5, 3)


def test_figures_are_taken_over_all_replies():
    figures = summarize([Reply(0, [1, 1.1, 1.2], 10, 3), Reply(1, [4, 4.5], 30, 2)], duration_s=5)
    expected = {"requests_per_s": 0.4, "input_tokens_per_s": 8, "output_tokens_per_s": 1}
    expected |= {"ttft_p50_ms": 2000, "ttft_p90_ms": 2800, "inter_token_p50_ms": 100, "inter_token_p99_ms": 492}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_replies_of_one_token_have_no_inter_token_latency(run):
    assert not any("inter_token" in name for name in run("--output-tokens 1")["custom"]["median"])


def test_repeats_are_reduced_to_their_median():
    assert median_of([{"speed": 1}, {"speed": 100}, {"speed": 3}]) == {"speed": 3}
