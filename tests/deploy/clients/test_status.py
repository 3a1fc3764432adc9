import itertools
import re

import pytest

from lockstep.deploy.commands.clients.metrics import Reading
from lockstep.deploy.commands.clients.server import find_server
from lockstep.deploy.errors import SettingsError
from tests.deploy.clients.stand_in import ESCAPES, ESCAPES_SHOWN, HANG_UP, api_error

RANK = {"rank": 0, "pid": 411, "node": "node-a", "device": "cuda:0", "weight_bytes": 3 * 2**30}
GROUP = {
    "id": "a1",
    "state": "ready",
    "epoch": 2,
    "recoveries": 1,
    "running": 3,
    "waiting": 4,
    "kv_blocks_total": 4096,
    "kv_blocks_in_use": 1024,
    "ranks": [RANK, RANK | {"rank": 1, "device": None, "weight_bytes": None}],
    "incidents": [{"epoch": 1, "kind": "died", "cause": "rank 1 died", "action": "replacing it"}],
}


def metrics(tokens, fast, slow, prefix="lockstep:"):
    """Two groups, each with `fast` first tokens under 0.1 s, and `slow` between that and 0.5 s."""
    lines = [f"# TYPE {prefix}generation_tokens_total counter"]
    lines += [f'{prefix}generation_tokens_total{{group="{group}"}} {tokens}' for group in "ab"]
    lines += [f"# TYPE {prefix}time_to_first_token_seconds histogram"]
    for group, (bound, count) in itertools.product("ab", [(0.1, fast), (0.5, fast + slow), ("+Inf", fast + slow)]):
        lines.append(f'{prefix}time_to_first_token_seconds_bucket{{group="{group}",le="{bound}"}} {count}')
    return "\n".join(lines) + "\n"


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


@pytest.fixture
def status(server, lockstep):
    server.routes |= {
        "/cluster": (200, {"groups": [GROUP], "ingress": {"incidents": []}}),
        "/ready": (200, {"status": "ok"}),
        "/metrics": (200, metrics(10, 10, 0)),
    }
    return lambda *flags: lockstep("status", "--url", server.url, "--interval", 0.01, *flags)


def test_a_ready_server_is_shown_whole(server, status):
    result = status()
    assert result.returncode == 0
    for row in (
        [f"{server.url} is ready"],
        ["a1", "ready", "2", "1", "3", "4", "1,024 of 4,096 (25%)"],
        ["a1", "0", "node-a", "411", "cuda:0", "3,072 MiB"],
        ["a1", "1", "node-a", "411", "-", "-"],
        ["Tokens a second: 0.0 output, - prompt"],
        ["first token", "50 ms", "99 ms", "all requests"],
        ["a1", "1", "rank 1 died", "replacing it"],
    ):
        assert row in rows(result.stdout)


@pytest.mark.parametrize("prefix", ["lockstep:", "vllm:", ""])
def test_rates_and_latencies_cover_all_groups_between_two_readings_under_any_prefix(prefix):
    earlier, later = Reading.parse(metrics(10, 10, 0, prefix), 1), Reading.parse(metrics(40, 10, 4, prefix), 3)
    assert later.rate("generation_tokens_total", earlier) == 30
    assert later.quantile("time_to_first_token_seconds", 0.5, earlier) == pytest.approx(0.3)
    assert later.quantile("time_to_first_token_seconds", 0.5) == pytest.approx(0.07)


def test_a_restart_between_readings_gives_no_figure_rather_than_a_wrong_one():
    earlier, later = Reading.parse(metrics(40, 10, 0), 1), Reading.parse(metrics(10, 2, 20), 3)
    assert later.rate("generation_tokens_total", earlier) is None
    assert later.quantile("time_to_first_token_seconds", 0.5, earlier) is None


def test_a_server_that_is_not_ready_is_shown_and_fails(server, status):
    server.routes["/ready"] = api_error(503, "No group can take a request now.")
    result = status()
    assert result.returncode == 1
    assert "not ready: No group can take a request now." in result.stdout
    assert "rank 1 died" in result.stdout


@pytest.mark.parametrize("answer", [api_error(404), (200, "<html>"), (200, "up 1\n"), HANG_UP])
def test_the_rest_is_shown_without_metrics(server, status, answer):
    server.routes["/metrics"] = answer
    result = status()
    assert (result.returncode, "node-a" in result.stdout, "/metrics cannot be read" in result.stdout) == (0, True, True)


@pytest.mark.parametrize(
    ("answer", "said"),
    [(HANG_UP, "no answer from"), ((200, "<html>"), "check --url"), (api_error(401), "needs an API key")],
)
def test_a_server_that_cannot_be_read_fails_with_the_remedy(server, status, answer, said):
    server.routes["/cluster"] = answer
    result = status()
    assert (result.returncode, result.stdout) == (1, "")
    assert said in result.stderr


def test_what_the_server_says_stays_text(server, status):
    group = {"id": ESCAPES, "state": ESCAPES, "incidents": [{"cause": f"{ESCAPES}\nforged line"}]}
    server.routes |= {"/cluster": (200, {"groups": [group]}), "/ready": api_error(503, ESCAPES)}
    shown = status().stdout
    assert shown.count(ESCAPES_SHOWN) == 5
    assert f"{ESCAPES_SHOWN} forged line" in shown


def test_watching_goes_on_through_an_outage(server, status, monkeypatch):
    up = server.routes["/cluster"]
    answers = iter([HANG_UP, up])

    def next_frame(_):
        if (answer := next(answers, None)) is None:
            raise KeyboardInterrupt
        server.routes["/cluster"] = answer

    monkeypatch.setattr("lockstep.deploy.commands.clients.status.time.sleep", next_frame)
    result = status("--watch")
    assert result.returncode == 130
    assert re.findall("is ready|no answer", result.stdout) == ["is ready", "no answer", "is ready"]


@pytest.mark.parametrize("url", ["localhost:8000", "http://localhost:8000/", "http://localhost:8000/v1/"])
def test_a_url_is_taken_as_people_write_it(url):
    assert find_server(url, None).url == "http://localhost:8000"


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "localhost:99999", "me:secret@localhost"])
def test_a_bad_url_is_refused_and_a_password_is_not_repeated(url):
    with pytest.raises(SettingsError, match="--url") as refusal:
        find_server(url, None)
    assert "secret" not in str(refusal.value)
