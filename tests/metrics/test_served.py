"""`/metrics` of real groups. The tests share them, so each looks only at what it added."""

import itertools
import json
import logging
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.cluster.router import groups
from tests.faulty_runner import RAISES
from tests.ingress.serving import wait_until
from tests.metrics.deployment import KEY, MODEL, Deployment
from tests.metrics.prometheus import alert_rules, dashboard_queries, prometheus
from tests.programs import require


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Deployment() as deployment:
        deployment.start(tmp_path_factory.mktemp("model"))
        # Or a spare could become warm between two scrapes that a test compares.
        wait_until(lambda: [group["spares"] for group in deployment.first.groups()] == [1, 1], 60)
        yield deployment


@pytest.fixture
def served(started, monkeypatch):
    monkeypatch.setattr(groups, "SCRAPE_TIMEOUT_S", 30)
    for relay in started.relays.values():
        started.run(relay.mend())
    for ingress in (started.first, started.second):
        ingress.wait_until_ready()
        wait_until(lambda: ingress.scrape()("num_requests_running") == 0)  # noqa: B023
    return started


def gains(ingress):
    """Return a function that makes one like a `Scrape`, of what has been added since now."""
    before = ingress.scrape()

    def since():
        after = ingress.scrape()
        return lambda name, **labels: after(name, **labels) - before(name, **labels)

    return since


def test_the_counts_are_those_of_the_replies(served):
    since = gains(served.first)
    prompt = list(range(20, 60))
    usages = [served.first.complete(prompt=prompt, max_tokens=5).json()["usage"] for _ in range(3)]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    gained = since()
    assert gained("prefix_cache_hits_total") == gained("prompt_tokens_cached_total") == cached > 0
    assert gained("prefix_cache_queries_total") == gained("prompt_tokens_total") == 120
    assert gained("request_prompt_tokens_sum") == 120
    assert gained("generation_tokens_total") == gained("request_generation_tokens_sum") == 15
    assert gained("request_success_total", finished_reason="length") == gained("responses_total", status="200") == 3
    assert gained("step_time_seconds_count") == 15
    assert gained("iteration_tokens_total_sum") == 120 - cached + 12
    assert gained("inter_token_latency_seconds_count") == 12
    assert [gained("request_generation_tokens_bucket", le=bound) for bound in ("2.0", "5.0", "+Inf")] == [0, 3, 3]
    phases = [gained(f"request_{phase}_time_seconds_sum") for phase in ("prefill", "decode", "inference")]
    assert phases[0] + phases[1] == pytest.approx(phases[2])
    assert 0 < gained("time_to_first_token_seconds_sum") < gained("e2e_request_latency_seconds_sum")


def test_a_scored_prompt_is_not_counted_as_generated(served):
    since = gains(served.first)
    for max_tokens in (0, 2):
        served.first.complete(prompt=list(range(60, 90)), echo=True, logprobs=0, max_tokens=max_tokens)
    gained = since()
    assert (gained("prompt_tokens_total"), gained("generation_tokens_total")) == (60, 2)
    assert gained("time_to_first_token_seconds_count") == gained("inter_token_latency_seconds_count") == 1


def test_a_stop_string_is_a_stop_although_the_engine_never_saw_it(served):
    since = gains(served.first)
    only_a = {"300": 100}
    text = served.first.complete(logit_bias=only_a, max_tokens=1).json()["choices"][0]["text"]
    for max_tokens in (3, 200):
        served.first.complete(logit_bias=only_a, stop=text * 3, max_tokens=max_tokens, n=2)
    served.first.complete(max_tokens=-1)
    gained = since()
    reasons = [gained("request_success_total", finished_reason=why) for why in ("stop", "length", "abort", "error")]
    assert reasons == [4, 1, 0, 0]
    assert gained("request_generation_tokens_sum") == 1 + 4 * 3
    assert (gained("request_params_n_count"), gained("request_params_n_sum")) == (3, 5)
    assert gained("responses_total", status="400") == 1


def test_every_ingress_reports_the_same_even_of_one_that_is_gone(served):
    since = gains(served.second)
    with served.ingress() as passing:
        for ingress in (passing, served.first, served.second):
            ingress.complete(max_tokens=2)
    wait_until(lambda: since()("responses_total") == 3)
    with served.ingress() as newcomer:
        assert newcomer.scrape().samples == served.first.scrape().samples == served.second.scrape().samples


def test_no_series_falls_when_scrapes_alternate_under_load(served):
    ingresses, seen = [served.first, served.first, served.second] * 2, {}
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(ingress.complete, max_tokens=200) for ingress in ingresses]
        rounds_left = len(ingresses)  # These come after the last reply, so that both ingresses have counted.
        for ingress in itertools.cycle(ingresses):
            rounds_left -= all(reply.done() for reply in replies)
            if not rounds_left:
                break
            for sample in ingress.scrape().samples:
                if sample.name.endswith(("_total", "_bucket", "_count", "_sum")):
                    series = (sample.name, *sample.labels.items())
                    assert sample.value >= seen.get(series, 0), series
                    seen[series] = sample.value
        assert {reply.result().status_code for reply in replies} == {200}


def test_a_silent_controller_shows_its_state_but_no_stale_counts(served, monkeypatch):
    silent, other = served.relays
    served.run(served.relays[silent].freeze())
    monkeypatch.setattr(groups, "SCRAPE_TIMEOUT_S", 0.3)

    def engines(name):
        return {sample.labels["engine"] for sample in served.first.scrape().samples if name in sample.name}

    wait_until(lambda: engines("generation_tokens_total") == {other})
    assert engines("group_state") == {silent, other}


def test_while_the_store_is_away_a_scrape_lacks_only_the_ingresses_series_and_no_count_is_lost(served, monkeypatch):
    since = gains(served.second)
    with monkeypatch.context() as patch:
        for method in ("read", "write"):
            patch.setattr(served.count_store, method, lambda *_: 1 / 0)
        assert served.first.complete(max_tokens=2).status_code == 200
        names = {sample.name for sample in served.first.scrape().samples}
        assert "lockstep:generation_tokens_total" in names and "lockstep:responses_total" not in names
    wait_until(lambda: since()("responses_total") == 1)


def test_a_lost_controller_is_counted_once_and_so_is_each_sequence_that_moved(served):
    lost, kept = served.relays
    since = gains(served.first)
    for relay in served.relays.values():
        served.run(relay.freeze())
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda token: served.first.complete(prompt=[token]), range(20, 24))
        wait_until(lambda: served.first.http.get("/cluster").json()["ingress"]["sequences"] == 4)
        served.run(served.relays[lost].cut())
        served.run(served.relays[kept].mend())
        assert {reply.status_code for reply in replies} == {200}
    served.second.scrape()
    gained, now = since(), served.first.scrape()
    assert gained("controllers_lost_total", engine=kept) == 1
    assert gained("resumed_sequences_total", engine=kept) == 2
    assert gained("request_success_total", engine=kept, finished_reason="length") == 4
    assert (now("group_state", engine=lost, state="lost"), now("num_groups_ready")) == (1, 1)


def test_a_request_that_breaks_a_group_is_counted_and_can_be_traced(served, caplog):
    since = gains(served.first)
    with caplog.at_level(logging.INFO, "lockstep"):
        response = served.first.complete(seed=RAISES)
        served.first.wait_until_ready()
        gained = since()
    assert gained("request_success_total", finished_reason="error") == gained("responses_total", status="500") == 1
    assert gained("recoveries_total") == gained("incidents_total", kind="raised") > 0
    writers = {record.name for record in caplog.records if response.headers["x-request-id"] in record.getMessage()}
    assert writers == {"lockstep.controller", "lockstep.requests"}


def test_promtool_objects_only_to_vllms_way_of_naming(served):
    text = served.first.http.get("/metrics").text
    check = subprocess.run([require("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    remarks = [line for line in check.stderr.splitlines() if "should not contain ':'" not in line]
    assert [line.split()[0] for line in remarks] == ["lockstep:iteration_tokens_total"]


def test_prometheus_answers_every_dashboard_and_alert_query(served, tmp_path):
    with prometheus(tmp_path, [served.first.address, served.second.address], KEY) as query:
        wait_until(lambda: len(query("up == 1")) == 2, 60)
        served.first.complete(max_tokens=20)
        panels = dashboard_queries(MODEL)
        wait_until(lambda: len(query("rate(lockstep:responses_total[1m]) > 0")) == 2, 60)

        for text in [*(rule["expr"] for rule in alert_rules()), *(text for own in panels.values() for text in own)]:
            query(text)
            selectors = re.findall(r"lockstep:\w+(?:\{.*?\})?", text)
            assert selectors and all(map(query, selectors)), text
        empty = {title for title, own in panels.items() if not all(map(query, own))}
        assert empty == {"Incidents by cause"}
        (ranks,) = query(panels["Ranks"][0])
        assert ranks["value"][1] == "2", "two ingresses must not double a figure"
        assert query(f"lockstep:num_groups_ready{{model_name={json.dumps(MODEL)}}} == 2")
