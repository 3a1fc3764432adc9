"""The status page in a real browser."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.snapshot import GroupMetrics, MetricsSnapshot
from lockstep.cluster.metrics.tally import Tally
from lockstep.cluster.protocol.faults import Incident
from lockstep.cluster.protocol.messages import GroupStatus, RankStatus
from lockstep.cluster.protocol.request import RequestError
from tests.ingress.browser import chromium
from tests.ingress.serving import serve, wait_until

KEY = "clé"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
RANKS = [
    RankStatus(0, 411, "10.0.0.1", "cuda:0", "00ab", 1, 3 * 2**30),
    RankStatus(1, 412, MARKUP, None, "0", None, None),
]
GROUP = GroupStatus("a1", "ready", 2, 1, 410, "nccl", 64, 200, 50, 3, 7, 9, 0, 0, RANKS, [], "cuda", [])

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(folders):
    with serve(folders["smol"], api_keys=[KEY], served_model_names=[MARKUP]) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def show(server, *groups, incidents=()):
    server.source.cluster = {"groups": groups, "ingress": {"draining": False, "incidents": incidents}}


@pytest.fixture
def locked(server, browser):
    """A page that must raise no error, break no policy and ask no other server for anything."""
    server.source.reset()
    server.source.max_model_len = 512
    show(server, GROUP)
    origin, problems = f"http://127.0.0.1:{server.port}/", []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(origin)
        yield page
    assert problems == []


def enter(page, box, text):
    page.fill(box, text)
    page.press(box, "Enter")


@pytest.fixture
def page(locked):
    enter(locked, "#key", KEY)
    expect(locked.locator("#health")).to_have_text("serving")
    return locked


def test_the_policy_allows_only_the_pages_own_files(server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert {word for rule in policy.split("; ") for word in rule.split()[1:]} == {"'none'", "'self'", "'script'"}


def test_nothing_shows_without_the_right_key_and_a_reload_keeps_it(locked):
    enter(locked, "#key", "wrong")
    expect(locked.locator("#key-note")).to_have_text("That key was refused.")
    assert "bold" not in locked.content()
    enter(locked, "#key", KEY)
    expect(locked.locator("#health")).to_have_text("serving")
    locked.reload()
    expect(locked.locator("#groups")).to_contain_text("50 of 200 KV blocks")
    expect(locked.locator("#groups tr").nth(1).locator("td")).to_have_text(
        ["0", "10.0.0.1", "cuda:0", "411", "3.0 GiB", "00ab"]
    )


def test_markup_in_a_reply_a_name_or_an_incident_stays_text(server, page):
    incident = Incident(1, MARKUP, MARKUP, MARKUP)
    show(server, replace(GROUP, id=MARKUP, incidents=[incident]), incidents=[incident])
    server.will_say(MARKUP)
    enter(page, "#prompt", MARKUP)
    for place in ("#model", ".user", ".assistant", "#groups h2", "#groups table", "#incidents li >> nth=1"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("b, img[src=x]").count() == 0


def test_a_chat_streams_stops_remembers_and_shows_errors(server, page):
    server.source.scripts = [server.encode("Half a thought")]
    enter(page, "#prompt", "First question")
    expect(page.locator(".assistant")).to_have_text("Half a thought")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#send")).to_have_text("Send")
    wait_until(lambda: server.source.streams[0].cancelled)

    server.source.error = RequestError("failed", MARKUP)
    enter(page, "#prompt", "Second question")
    expect(page.locator(".error")).to_have_text(MARKUP)
    sent = b"".join(server.tokenizer.spell(token)[1] for token in server.source.requests[-1].tokens)
    assert re.search(b"First question.*Half a thought.*Second question", sent, re.DOTALL)


def test_figures_are_what_was_gained_while_the_page_watched(server, page, monkeypatch):
    tally, of_ingresses = Tally(), Tally()
    of_ingresses.observe(catalog.FIRST_TOKEN, 100, 1000)

    async def read_metrics():
        tally.add(catalog.GENERATION_TOKENS, 500)
        tally.add(catalog.CACHE_QUERIES, 100)
        tally.add(catalog.CACHE_HITS, 40)
        of_ingresses.observe(catalog.FIRST_TOKEN, 0.2)
        return [GroupMetrics("a1", "ready", MetricsSnapshot(tally, 64, {}), of_ingresses), GroupMetrics("b2", "lost")]

    monkeypatch.setattr(server.source, "read_metrics", read_metrics)
    show(server, GROUP, replace(GROUP, id="b2", state="lost"))
    expect(page.locator(".tile")).to_contain_text(
        [
            re.compile(r"Throughput[1-9]\d*tokens/s"),
            "200msmean; 95% within 250 ms",
            "no requests lately",
            "3running7 waiting",
            "25% in use40% prefix hit rate",
        ]
    )
    expect(page.locator("#health")).to_have_text("1 of 2 groups ready")
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("unreachable")
