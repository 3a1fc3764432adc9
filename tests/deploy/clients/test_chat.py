import io
import json
import os
import pty
import signal
import subprocess
import threading

import pytest

from tests.deploy.clients.stand_in import ESCAPES, ESCAPES_SHOWN, HANG_UP, api_error, spawn

CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"


def event(text):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]}, ensure_ascii=False)}\n\n".encode()


def shout(body):
    return 200, [b": keep-alive\n\n", event(None), *map(event, body["messages"][-1]["content"].upper()), DONE]


def turns(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


@pytest.fixture
def chat(server, lockstep, monkeypatch):
    server.routes[CHAT] = shout

    def run(piped, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(piped))
        return lockstep("chat", "--url", server.url, *flags)

    return run


def test_each_piped_line_is_a_turn_that_carries_the_history(server, chat):
    result = chat("\ufeffone\r\n\ntwo\n/clear\nthree\n/exit\nfour\n", "--system-prompt", "Shout.")
    assert (result.returncode, result.stdout, result.stderr) == (0, "ONE\nTWO\nTHREE\n", "")
    assert [*map(turns, server.bodies[1:])] == [
        [("system", "Shout."), ("user", "one"), ("assistant", "ONE"), ("user", "two")],
        [("system", "Shout."), ("user", "three")],
    ]


def test_a_quick_message_is_sent_whole_with_the_flags(server, chat):
    assert chat("unread", "-q", "a\nb", "--model", "alias", "--max-tokens", 7, "--temperature", 0).stdout == "A\nB\n"
    messages = [{"role": "user", "content": "a\nb"}]
    assert server.bodies == [
        {"model": "alias", "max_tokens": 7, "temperature": 0, "stream": True, "messages": messages}
    ]


def test_escapes_are_shown_as_text_however_the_reply_is_cut_and_the_history_keeps_them(server, chat):
    reply = f"é\u2028{ESCAPES}"
    server.routes[CHAT] = 200, [bytes([byte]) for byte in b"".join([*map(event, reply), DONE])]
    assert chat("one\ntwo\n").stdout == f"é\u2028{ESCAPES_SHOWN}\n" * 2
    assert turns(server.bodies[1])[1] == ("assistant", reply)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (api_error(400, ESCAPES), f"answered 400: {ESCAPES_SHOWN}"),
        ((200, [event("a"), f"data: {json.dumps(api_error(503, ESCAPES)[1])}\n\n".encode(), DONE]), ESCAPES_SHOWN),
        ((200, [event("a")]), "closed before the reply ended"),
        ((200, [b"data: 7\n\n"]), "not part of a chat reply"),
        (HANG_UP, "no answer from"),
    ],
)
def test_a_failed_turn_ends_a_piped_chat_with_the_reason(server, chat, answer, said):
    server.routes[CHAT] = answer
    result = chat("one\ntwo\n")
    assert (result.returncode, len(server.bodies)) == (1, 1)
    assert said in result.stderr


def test_the_key_comes_from_the_flag_or_else_the_environment(server, chat, monkeypatch):
    server.key = "right"
    assert "needs an API key" in chat("a").stderr
    monkeypatch.setenv("VLLM_API_KEY", "right\n")
    assert chat("a").stdout == "A\n"
    monkeypatch.setenv("LOCKSTEP_API_KEY", "wrong")
    assert "the API key is wrong" in chat("a").stderr
    assert chat("a", "--api-key", "right").stdout == "A\n"


def test_in_a_terminal_a_reply_streams_and_ctrl_c_drops_only_its_turn(server):
    released = threading.Event()

    def stall():
        yield event("first")
        released.wait(60)

    server.routes[CHAT] = lambda body: (200, stall()) if len(server.bodies) == 1 else shout(body)
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with spawn("chat", "--url", server.url, stdin=terminal, **pipes) as process:
        os.write(keyboard, b"one\n")
        assert process.stdout.read(7) == b"> first"
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"two\n/exit\n")
        assert process.stdout.read() == b"\n> TWO\n> "
        assert process.wait() == 0
    released.set()
    os.close(keyboard)
    os.close(terminal)
    assert turns(server.bodies[1]) == [("user", "two")]
