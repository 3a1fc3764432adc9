"""`lockstep bench`, against a stand-in server on loopback."""

import json
import random
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from lockstep.deploy.commands.bench.figures import summarize
from lockstep.deploy.commands.bench.load import Load, Run
from lockstep.deploy.commands.bench.replies import Reply, read_reply
from lockstep.deploy.commands.cli import main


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


def bench(server, arguments):
    sizes = ["--num-prompts", "4", "--random-input-len", "8", "--random-output-len", "5"]
    return main(["bench", "--base-url", server.url, *sizes, *arguments.split()])


@pytest.fixture
def run(server, tmp_path):
    def run(arguments):
        assert bench(server, f"--save-result --result-dir {tmp_path}/new --result-filename a.json {arguments}") == 0
        return [json.loads(line) for line in (tmp_path / "new/a.json").read_text().splitlines()]

    return run


def test_a_command_line_of_vllms_sends_what_it_says(server, run):
    (figures,) = run(
        "serve --backend vllm --dataset-name random --model m --tokenizer t --ignore-eos --random-input-len 64 "
        "--random-output-len 9 --num-prompts 6 --num-warmups 2 --temperature 0.7 --top-p 0.9 --top-k 40"
    )
    assert len(server.bodies) == 1 + 2 + 6
    for body in server.bodies:
        assert (body["model"], len(body["prompt"]), body["max_tokens"], body["ignore_eos"]) == ("m", 64, 9, True)
        assert [body[key] for key in ("temperature", "top_p", "top_k")] == [0.7, 0.9, 40]
    assert [figures[key] for key in ("completed", "total_input_tokens", "total_output_tokens")] == [6, 384, 54]
    assert figures["output_throughput"] * figures["duration"] == pytest.approx(54)


def test_a_prefix_is_shared_within_a_run_and_never_between_runs(server, run):
    for _ in range(2):
        run("--random-prefix-len 30 --max-concurrency 1 2")
    prompts = [tuple(body["prompt"]) for body in server.bodies]
    assert (len(set(prompts)), len({prompt[:30] for prompt in prompts})) == (18, 6)


def test_lengths_vary_within_the_range_ratio(server, run):
    run("--num-prompts 40 --random-input-len 100 --random-range-ratio 0.5 --max-concurrency 4 --seed 0")
    lengths = [len(body["prompt"]) for body in server.bodies]
    assert 50 <= min(lengths) < 70 and 130 < max(lengths) <= 150


def test_concurrency_bounds_the_requests_in_flight_and_waiting_for_it_is_not_latency(server, run):
    server.delay_s = 0.15
    (figures,) = run("--max-concurrency 3 --num-prompts 12")
    assert max(server.crowds) == 3
    assert 150 <= figures["median_ttft_ms"] < 1000 * figures["duration"] / 2


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    gaps = [b - a for a, b in pairwise(Load(None, 50, burstiness).due_times(20_000, random.Random(0)))]
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50 / burstiness**0.5, rel=0.05)


def test_an_arrival_rate_spreads_the_requests(run):
    assert run("--num-prompts 30 --request-rate 60 --seed 0")[0]["duration"] > 0.3


def test_an_arrival_that_waits_for_a_client_counts_the_wait(server, run):
    server.delay_s = 0.05
    assert run("--num-prompts 8 --max-concurrency 1 --request-rate 10000")[0]["p99_ttft_ms"] > 350


def test_a_sweep_is_drawn(server, run, capsys):
    server.delay_s = 0.02
    assert [each["max_concurrency"] for each in run("--max-concurrency 1 2 4")] == [1, 2, 4]
    chart, _, key = capsys.readouterr().out.partition("against the median latency")[2].partition("1: 1 at once")
    assert "3: 4 at once" in key
    assert all(
        any(number in line.partition("┤")[2] + line.partition("│")[2] for line in chart.splitlines()) for number in "13"
    )


def test_the_key_is_sent_and_a_refusal_fails_the_benchmark(server, capsys):
    server.authorization = "Bearer secret"
    assert bench(server, f"--base-url {server.url}/v1/ --api-key secret") == 0
    assert "output tokens/s" in capsys.readouterr().out
    for arguments in ("", "--model m"):
        assert bench(server, arguments) == 1
        assert "answered 401" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (lambda body: whole_stream(body | {"max_tokens": 4}), "4 tokens, not 5"),
        (lambda body: [token(), event(error={"message": "a rank died"})], "a rank died"),
        (lambda body: whole_stream(body)[:-2], "without its output or its usage"),
        (lambda body: [b"data: [1]\n\n"], "not in OpenAI's format"),
    ],
    ids=["short", "error", "cut", "odd"],
)
def test_a_reply_that_is_not_whole_fails_the_benchmark_at_the_first_request(server, capsys, stream, reason):
    server.stream = stream
    assert bench(server, "") == 1
    assert reason in capsys.readouterr().err
    assert len(server.bodies) == 1


def test_a_later_failure_is_counted_and_the_other_figures_are_kept(server, capsys, tmp_path):
    server.stream = lambda body: [] if len(server.bodies) == 3 else whole_stream(body)
    assert bench(server, f"--max-concurrency 1 --result-filename {tmp_path}/a.json") == 1
    figures = json.loads((tmp_path / "a.json").read_text())
    assert (figures["completed"], figures["failed"]) == (3, 1)
    assert "and 1 failed" in capsys.readouterr().out


def test_a_silent_server_fails_the_benchmark(server, capsys):
    server.delay_s, server.stream = 0.5, lambda body: []
    assert bench(server, "--model m --timeout 0.05") == 1
    assert "Timeout" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    ["latency", "--max-concurrency 0", "--request-rate -1", "--goodput ttft", "--goodput x:1", "--dataset-name hf"],
)
def test_senseless_options_are_refused_before_anything_is_sent(server, arguments):
    with pytest.raises(SystemExit, match="2"):
        bench(server, arguments)
    assert server.bodies == []


def test_a_result_that_cannot_be_written_is_refused_before_anything_is_sent(server, tmp_path):
    (tmp_path / "file").touch()
    assert bench(server, f"--save-result --result-dir {tmp_path}/file") == 2
    assert server.bodies == []


def test_a_token_is_timed_when_its_line_is_whole_and_other_events_are_not_tokens():
    arrivals = [
        (1, b": keep-alive\n\n" + event(choices=[{"delta": {"role": "assistant", "content": ""}}]) + token()[:9]),
        (2, token()[9:] + token("")),
        (3, event(choices=[{"delta": {"content": "a"}}]).replace(b"\n", b"\r\n")),
        (4, token("", "length") + usage(5, 3) + b"data: [DONE]\n\n"),
    ]
    assert read_reply(0, arrivals, 3) == Reply(0, [2, 2, 3], 5, 3)


def test_figures_are_taken_over_all_replies():
    run = Run(Load(), 5, [Reply(0, [1, 1.1, 1.2], 10, 3), Reply(1, [4, 4.5], 30, 6)], [])
    figures = summarize(run, [90], {"ttft": 1500, "tpot": 150})
    expected = {"request_throughput": 0.4, "request_goodput": 0.2, "total_token_throughput": 9.8}
    expected |= {"median_ttft_ms": 2000, "p90_ttft_ms": 2800, "median_itl_ms": 100, "mean_tpot_ms": 100}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_replies_of_one_token_have_no_time_between_tokens(run):
    assert not any("itl" in name or "tpot" in name for name in run("--random-output-len 1")[0])
