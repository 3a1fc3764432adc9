"""What a web page can make its visitor's browser do to the server. To Chromium here, every `.test` name is loopback."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from lockstep.cluster.protocol.messages import GroupStatus
from tests.end_to_end.nginx import nginx_before
from tests.ingress.browser import chromium
from tests.ingress.serving import COMPLETIONS, serve
from tests.programs import require

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
GROUP = GroupStatus("a1", "ready", 2, 1, 410, "nccl", 64, 200, 50, 3, 7, 9, 0, 0, [], [], "cuda", [])
POST = {"method": "POST", "body": '{"prompt": "Hello"}'}
FETCH = "([url, options]) => fetch(url, options).then((response) => response.status)"


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site_port():
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def running(folders, site_port):
    allowed = [f"http://friend.test:{site_port}", "http://llm.test"]
    with serve(folders["gpt2"], chat_template=TEMPLATE, root_path="/llm", allowed_origins=allowed) as served:
        yield served


@pytest.fixture
def server(running):
    running.source.reset()
    return running


@pytest.fixture(scope="module")
def keyed(folders):
    with serve(folders["gpt2"], chat_template=TEMPLATE, api_keys=["key"]) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


@pytest.mark.parametrize("site", ["other.test", "127.0.0.1"])
@pytest.mark.parametrize("target", ["127.0.0.1", "llm.test"])
def test_a_page_of_another_origin_cannot_start_a_generation(server, page, site_port, site, target):
    page.goto(f"http://{site}:{site_port}")
    for options in ({}, {"referrerPolicy": "no-referrer"}):  # The second makes the origin "null".
        page.evaluate(FETCH, [f"http://{target}:{server.port}{COMPLETIONS}", POST | {"mode": "no-cors"} | options])
    assert server.source.requests == []


def test_a_page_of_an_allowed_origin_reads_its_reply(server, page, site_port):
    page.goto(f"http://friend.test:{site_port}")
    options = POST | {"headers": {"content-type": "application/json"}}
    assert page.evaluate(FETCH, [server.url + COMPLETIONS, options]) == 200


def test_a_page_of_an_allowed_origin_is_held_to_the_allowed_methods(folders, page, site_port):
    page.goto(origin := f"http://friend.test:{site_port}")
    with serve(folders["pieces"], allowed_origins=[origin], allowed_methods=["GET"]) as served:
        assert page.evaluate(FETCH, [f"{served.url}/v1/models", {}]) == 200
        assert page.evaluate(FETCH, [served.url + COMPLETIONS, POST]) == 403
        assert served.source.requests == []


def test_a_page_whose_name_was_rebound_can_neither_generate_nor_read(server, page):
    page.goto(f"http://rebound.test:{server.port}/health")
    disguised = {"referrerPolicy": "no-referrer", "headers": {"user-agent": "curl/8", "accept-language": "*"}}
    requests = [(COMPLETIONS, POST), (COMPLETIONS, POST | disguised), ("/cluster", {}), ("/metrics", disguised)]
    assert [page.evaluate(FETCH, list(request)) for request in requests] == [403] * 4
    assert server.source.requests == []


def test_a_link_from_another_site_opens_the_status_page(server, page, site_port):
    page.goto(f"http://other.test:{site_port}")
    page.set_content(f'<a href="{server.url}/">Status</a>')
    with page.expect_response(f"{server.url}/cluster") as cluster:
        page.click("a")
    assert cluster.value.status == 200


def chat_on_the_status_page(server, page, url, key=None):
    server.source.cluster = {"groups": [GROUP], "ingress": {"draining": False, "incidents": []}}
    server.will_say("Good day")
    page.goto(url)
    for box, text in [("#key", key), ("#prompt", "Hello")]:
        if text:
            page.fill(box, text)
            page.press(box, "Enter")
        expect(page.locator("#health")).to_have_text("serving", timeout=30_000)
    expect(page.locator(".assistant")).to_have_text("Good day", timeout=30_000)


@pytest.mark.parametrize(("name", "path"), [("127.0.0.1", "/"), ("127.0.0.1", "/llm"), ("llm.test", "/llm/")])
def test_the_status_page_of_a_keyless_server_works_behind_nginx(server, page, tmp_path, name, path):
    with nginx_before(server.url, tmp_path) as proxy:
        chat_on_the_status_page(server, page, proxy.url.replace("127.0.0.1", name) + path)


def test_with_a_key_the_status_page_works_behind_nginx_under_any_name(keyed, page, tmp_path):
    with nginx_before(keyed.url, tmp_path) as proxy:
        chat_on_the_status_page(keyed, page, proxy.url.replace("127.0.0.1", "any.test"), "key")


def test_curl_works_with_any_host_through_nginx(server, tmp_path):
    with nginx_before(server.url, tmp_path) as proxy:
        curl = [require("curl"), "--fail-with-body", "--noproxy", "*", "-H", "Host: llm.example.com"]
        for request in (["/v1/models"], [COMPLETIONS, "-d", POST["body"]]):
            done = subprocess.run([*curl, proxy.url + request[0], *request[1:]], capture_output=True)
            assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "headers",
    [
        {"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"},
        {"user-agent": "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0.22631; en-US) PowerShell/7.4.1"},
    ],
)
def test_a_program_that_borrows_a_browsers_headers_works_with_any_host(server, headers):
    assert server.http.get("/v1/models", headers=headers | {"host": "llm.example.com"}).status_code == 200


@pytest.mark.parametrize("origin", ["https://other.example", "null", "", "http://[", "http://127.0.0.1"])
def test_a_key_does_not_excuse_another_origin_and_the_error_gives_the_remedy(keyed, origin):
    headers = {"origin": origin, "authorization": "Bearer key"}
    response = keyed.http.post(COMPLETIONS, json={"prompt": "Hello"}, headers=headers)
    assert response.status_code == 403
    assert repr(origin) in response.json()["error"]["message"] and "--allowed-origins" in response.text


def test_a_star_allows_every_page(folders):
    with serve(folders["pieces"], allowed_origins=["*"]) as served:
        headers = {"origin": "https://other.example", "host": "llm.example.com"}
        assert httpx.get(f"{served.url}/cluster", headers=headers, trust_env=False).status_code == 200
