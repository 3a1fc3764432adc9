"""Swagger UI in a real browser, on a server with a key and a root path."""

import json

import pytest
from playwright.sync_api import expect

from lockstep.cluster.ingress.http.operations import OPERATIONS
from tests.ingress.browser import chromium
from tests.ingress.serving import serve

KEY = "key"
MARKUP = "<img src=x onerror=alert(1)><b id=planted>bold</b>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(folders):
    with serve(folders["smol"], api_keys=[KEY], root_path="/llm", served_model_names=["private-name"]) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=["", "/llm"], ids=["stripped", "prefixed"])
def page(request, server, browser):
    """A page that must raise no error, break no policy and ask for nothing outside the prefix that it was opened at."""
    base, problems = f"{server.url}{request.param}/", []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(base) or problems.append(sent.url))
        page.goto(f"{base}docs")
        yield page
    assert problems == []


def test_the_page_shows_every_route_without_a_key_and_calls_one_with_it(server, page):
    expect(page.locator(".opblock-summary-path")).to_have_text([path for one in OPERATIONS for path in one.paths])
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator("#auth-bearer-value").fill(KEY)
    page.locator("#auth-bearer-value").press("Enter")
    page.locator(".close-modal").click()

    server.will_say(MARKUP)
    route = page.locator("#operations-default-complete")
    route.locator(".opblock-summary-control").click()
    route.get_by_role("button", name="Try it out").click()
    route.locator("textarea").fill(json.dumps({"prompt": "Hi", "max_tokens": 60}))
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text(MARKUP)
    assert page.locator("#planted, img[src=x]").count() == 0


def test_the_open_description_says_nothing_of_this_server(server):
    with_key = server.http.get("/openapi.json", headers={"x-api-key": KEY}).json()
    without = server.http.get("/docs/openapi.json")
    assert without.json()["paths"] == with_key["paths"]
    assert without.json()["info"]["version"] == "v1" != with_key["info"]["version"]
    assert "private-name" not in without.text and "/llm" not in without.text


def test_the_policy_allows_no_other_host_and_no_inline_script(server):
    policy = server.http.get("/docs").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "script-src 'self';" in policy
    assert {word for rule in policy.split("; ") for word in rule.split()[1:]} == {"'none'", "'self'", "data:"}
