"""Errors from behind the ingress, silence, disconnects and load."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from lockstep.cluster.protocol.request import RequestError
from tests.ingress.serving import CHAT, COMPLETIONS, serve, wait_until

STATUSES = {"failed": 500, "too_long": 400, "overloaded": 429, "unavailable": 503}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("moment", ["refusal", "error"])
def test_a_failure_before_the_first_token_sets_the_status(pieces, moment, stream):
    pieces.source.scripts = [[]]
    for kind, status in STATUSES.items():
        setattr(pieces.source, moment, RequestError(kind, "the reason"))
        response = pieces.post(COMPLETIONS, prompt="Hello", stream=stream)
        assert (response.status_code, response.json()["error"]["message"]) == (status, "the reason")
        assert ("retry-after" in response.headers) == (status == 429)


@pytest.mark.parametrize("outputs_per_read", [1, 9])
def test_a_failure_mid_stream_is_an_event_and_ends_the_siblings(pieces, outputs_per_read):
    source = pieces.source
    source.scripts, source.error = [pieces.encode("world")], RequestError("unavailable", "a rank died")
    source.outputs_per_read = outputs_per_read
    *chunks, last = pieces.chunks(COMPLETIONS, prompt="Hello", n=2)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == [" world", " world"]
    assert last["error"]["message"] == "a rank died"
    assert source.streams[0].cancelled == [source.requests[1].id]
    with pytest.raises(openai.APIError, match="a rank died"):
        list(pieces.client.completions.create(model="model", prompt="Hello", stream=True))


def test_a_bug_is_an_error_in_shape_that_keeps_its_details(pieces):
    pieces.source.scripts = [[300, -1]]
    last = pieces.chunks(COMPLETIONS, prompt="Hello", max_tokens=2, logprobs=0)[-1]
    response = pieces.post(COMPLETIONS, prompt="Hello", max_tokens=2, logprobs=0)
    assert (response.status_code, response.json()) == (500, last)
    assert "log has the details" in last["error"]["message"]


def test_only_a_silent_stream_gets_comments(folders):
    with serve(folders["pieces"], keep_alive_s=0.3) as served:
        served.source.read_delay_s = 0.02
        assert "keep-alive" not in served.post(COMPLETIONS, prompt="Hello", max_tokens=30, stream=True).text
        served.source.read_delay_s = 0.45
        text = served.post(COMPLETIONS, prompt="Hello", max_tokens=2, stream=True).text
        assert [event[0] for event in text.split("\n\n")[:4]] == [":", "d", ":", "d"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], [300, 301]], ids=["queued", "running"])
@pytest.mark.parametrize("api_keys", [[], ["key"]], ids=["open", "with a key"])
def test_a_disconnect_frees_every_sequence(folders, api_keys, script, stream):
    with serve(folders["pieces"], api_keys=api_keys) as served:
        served.source.scripts = [script]
        body = json.dumps({"prompt": "Hello", "n": 2, "stream": stream})
        headers = f"Host: localhost\r\nAuthorization: Bearer key\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", served.port), timeout=10) as connection:
            connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            wait_until(lambda: served.source.streams)
            if stream and script:
                assert connection.recv(12) == b"HTTP/1.1 200"
            assert len(served.source.streams[0].live) == 2
        wait_until(lambda: not served.source.streams[0].live)


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_handler_frees_its_sequence_and_leaves_no_task(pieces, stream):
    pieces.source.scripts = [[300]]

    async def cancel_a_request():
        inbox, outbox = asyncio.Queue(), asyncio.Queue()
        body = json.dumps({"prompt": "Hello", "stream": stream}).encode()
        inbox.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": [], "query_string": b""}
        handler = asyncio.create_task(pieces.app(scope, inbox.get, outbox.put))
        await asyncio.to_thread(wait_until, lambda: pieces.source.streams)
        handler.cancel()
        with pytest.raises(asyncio.CancelledError):
            await handler
        assert not pieces.source.streams[0].live
        await asyncio.sleep(0.01)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(cancel_a_request())


def test_health_answers_while_a_huge_chat_is_tokenized(smol):
    smol.source.max_model_len = 5_500_000  # Only its tokens can show that this request does not fit.
    messages = [{"role": "user", "content": "word " * 1_000_000}]
    waits_s, began = [], time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(smol.post, CHAT, messages=messages, max_tokens=5_000_000)
        while not refusal.done():
            start = time.monotonic()
            assert smol.http.get("/health").status_code == 200
            waits_s.append(time.monotonic() - start)
            time.sleep(0.05)
    assert "tokens and 5000000 more" in refusal.result().json()["error"]["message"]
    assert max(waits_s) < min(1, (time.monotonic() - began) / 2)


def test_text_that_cannot_fit_is_refused_untokenized(smol):
    assert "5000000 characters" in smol.post(COMPLETIONS, prompt="word " * 1_000_000).json()["error"]["message"]
