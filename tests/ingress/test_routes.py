import openai
import pytest

from cluster.ingress.monitoring import PAGE_FILES
from tests.ingress.serving import COMPLETIONS, HELLO, config_for, serve


def test_models_are_listed_with_the_context_that_holds_now(pieces):
    pieces.source.max_model_len = 48
    assert [(one.id, one.max_model_len) for one in pieces.client.models.list()] == [
        ("model", 48),
        ("alias", 48),
    ]
    assert pieces.client.models.retrieve("alias").id == "alias"


def test_another_model_is_not_found(pieces):
    with pytest.raises(openai.NotFoundError, match="model, alias") as caught:
        pieces.client.chat.completions.create(model="gpt-4", messages=HELLO)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_health_and_readiness_follow_the_source(pieces):
    for healthy, ready in [(True, True), (True, False), (False, False)]:
        pieces.source.healthy, pieces.source.ready = healthy, ready
        assert pieces.http.get("/health").status_code == (200 if healthy else 503)
        assert pieces.http.get("/ready").status_code == (200 if ready else 503)


def test_the_cluster_and_the_version_are_shown(pieces):
    assert pieces.http.get("/cluster").json() == pieces.source.describe()
    assert pieces.http.get("/version").json()["version"][0].isdigit()


def test_generation_routes_work_without_v1(pieces):
    assert pieces.reply("/completions", prompt="Hello")["object"] == "text_completion"
    assert pieces.reply("/chat/completions", messages=HELLO, max_tokens=1)["object"] == "chat.completion"


def test_a_wrong_route_or_method_is_an_error_in_shape(pieces):
    missing, wrong = pieces.http.get("/v1/pears"), pieces.http.get(COMPLETIONS)
    assert (missing.status_code, wrong.status_code, wrong.headers["allow"]) == (404, 405, "POST")
    assert "/v1/pears" in missing.json()["error"]["message"]
    assert wrong.json()["error"]["type"] == "invalid_request_error"


def test_with_keys_only_the_probes_and_the_page_are_open(folders):
    with serve(folders["pieces"], api_keys=["one", "two"]) as served:
        calls = [(method, route.path) for route in served.app.routes for method in route.methods]
        calls += [("GET", "/unknown"), ("GET", "/health/")]
        answered = {path for method, path in calls if served.http.request(method, path).status_code != 401}
        assert answered == {"/health", "/ready", *PAGE_FILES}

        def status(authorization):
            return served.http.get("/cluster", headers={"authorization": authorization}).status_code

        assert {status(value) for value in ("Bearer one", "bearer two")} == {200}
        assert {status(value) for value in ("Bearer", "Bearer on", "Basic one", "one", b"Bearer \xff")} == {401}
        with pytest.raises(openai.AuthenticationError):
            served.client.models.list()


def test_public_metrics_open_nothing_else(folders):
    with serve(folders["pieces"], api_keys=["one"], public_metrics=True, metrics_prefix="vllm:") as served:
        assert 'vllm:num_groups_ready{model_name="model"} 0.0' in served.http.get("/metrics").text
        assert {served.http.get(path).status_code for path in ("/stats", "/cluster", "/v1/models")} == {401}


def test_a_blank_key_is_refused_at_start(folders):
    with pytest.raises(ValueError, match="blank"):
        config_for(folders["pieces"], api_keys=["one", " "])
