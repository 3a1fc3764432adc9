"""`--url`: what is sent, what is tried again, and what is final."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from lockstep.deploy.commands.batch.sender import LONGEST_WAIT_S
from tests.deploy.batch.files import COMPLETIONS, line, shout
from tests.deploy.clients.stand_in import ESCAPES, ESCAPES_SHOWN, HANG_UP, api_error

AWAY = [
    api_error(429),
    api_error(503),
    HANG_UP,
    (502, "<html>Bad Gateway"),
    (504, ""),
    (500, "Internal Server Error"),
    (404, "Path not found"),
    (200, '{"choices": ['),
]


def test_a_row_has_the_shape_of_openais(server, batch, files):
    server.routes[COMPLETIONS] = lambda body: (*shout(body), {"x-request-id": "r1"})
    files.write(line("a"))
    result = batch()
    (row,) = files.rows()
    assert row.pop("id").startswith("batch_req_1_")
    response = {"status_code": 200, "request_id": "r1", "body": shout({"prompt": "a"})[1]}
    assert row == {"custom_id": "a", "response": response, "error": None, "fingerprint": {"model": "model"}}
    assert (result.returncode, result.stdout) == (0, "")
    assert "1 of 1 rows, 0 failed" in result.stderr


def test_requests_go_unstreamed_and_at_low_priority_unless_they_set_their_own(server, batch, files):
    files.write(line("a", stream=True, stream_options={}, seed=2**70), line("b", priority=-1, model="model"))
    batch("alias", "--concurrency", 1)
    assert server.bodies == [
        {"prompt": "a", "seed": 2**70, "priority": 100, "model": "alias"},
        {"prompt": "b", "priority": -1, "model": "model"},
    ]


def test_a_server_that_is_away_is_tried_again_with_waits_that_grow_to_a_bound(server, batch, files, monkeypatch):
    answers, waits = iter([(*api_error(429), {"retry-after": "7"}), *AWAY * 3]), []

    async def note(wait_s):
        waits.append(wait_s)
        await asyncio.sleep(0)

    monkeypatch.setattr("lockstep.deploy.commands.batch.sender.asyncio", SimpleNamespace(sleep=note))
    server.routes[COMPLETIONS] = lambda body: next(answers, None) or shout(body)
    files.write(line("a"))
    assert (batch().returncode, files.texts(), len(waits)) == (0, ["A"], 1 + 3 * len(AWAY))
    assert waits[0] == 7
    assert waits[1] < waits[4] < waits[7] < LONGEST_WAIT_S / 2 <= waits[-1] <= max(waits) <= LONGEST_WAIT_S


@pytest.mark.parametrize("answer", [api_error(503), HANG_UP, api_error(401), (308, "", {"location": "/moved"})])
def test_a_row_that_the_server_would_not_take_is_left_for_the_next_run(server, batch, files, answer):
    server.routes[COMPLETIONS] = lambda body: answer if body["prompt"] == "b" else shout(body)
    files.write(line("a"), line("b"))
    result = batch("--concurrency", 1, "--retry-timeout", 0.02)
    assert (result.returncode, files.texts()) == (1, ["A"])
    assert "run the same command again" in result.stderr
    server.routes[COMPLETIONS] = shout
    assert (batch().returncode, files.texts()) == (0, ["A", "B"])


def test_a_reply_that_never_comes_is_asked_for_again(server, batch, files):
    released = threading.Event()
    server.routes[COMPLETIONS] = lambda body: released.wait(60 if len(server.bodies) == 1 else 0) or shout(body)
    files.write(line("a"))
    assert (batch("--request-timeout", 0.2).returncode, files.texts()) == (0, ["A"])
    assert len(server.bodies) > 1
    server.routes[COMPLETIONS] = HANG_UP


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (api_error(400, ESCAPES), "invalid_request_error"),
        (api_error(404, ESCAPES, "model_not_found"), "model_not_found"),
        (api_error(500, ESCAPES, "failed"), "failed"),
        ((413, ESCAPES), "http_413"),
    ],
)
def test_the_servers_verdict_on_a_request_is_final(server, batch, files, answer, code):
    server.routes[COMPLETIONS] = answer
    files.write(line("a"))
    result = batch()
    (row,) = files.rows()
    assert (result.returncode, len(server.bodies), row["response"]["status_code"]) == (3, 1, answer[0])
    assert row["error"] == {"code": code, "message": f"Line 1: {ESCAPES}"}
    assert ESCAPES_SHOWN in result.stderr


def test_a_wrong_key_model_or_flag_stops_the_run_before_any_row(server, batch, files):
    server.key = "right"
    files.write(line("a"))
    for flags, status, said in [
        (["--api-key", "wrong"], 1, "the API key is wrong"),
        (["other", "--api-key", "right"], 2, "use one of model, alias"),
        (["-tp", "2"], 2, "--tensor-parallel-size cannot change the running server"),
    ]:
        result = batch(*flags)
        assert (result.returncode, said in result.stderr, files.count()) == (status, True, 0)
    assert batch("--api-key", "right").returncode == 0


@pytest.mark.parametrize("in_terminal", [False, True])
def test_progress_is_a_bar_in_a_terminal_and_plain_lines_elsewhere(server, batch, files, monkeypatch, in_terminal):
    shown = threading.Event()
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(in_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("lockstep.deploy.commands.batch.progress.LOG_PERIOD_S", 0.01)
    monkeypatch.setattr(
        "lockstep.deploy.commands.batch.progress.Tally.with_forecast", lambda tally: shown.set() or f"at {tally}"
    )
    server.routes[COMPLETIONS] = lambda body: shown.wait(60) and shout(body)
    files.write(line("a"))
    messages = batch().stderr
    assert "at 0 of 1 rows" in messages
    assert ("━" in messages, "\x1b" in messages) == (in_terminal, in_terminal)
