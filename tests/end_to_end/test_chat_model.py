"""What `make serve` starts, on two actors over shared memory, as the official client and a terminal see it."""

import itertools
import os
import signal
import sys
from pathlib import Path

import openai
import psutil
import pytest

from tests import hub
from tests.end_to_end.checks import PROSE, complete, largest_logprob_error, wait_until_idle
from tests.oracle import SMOLLM, chat_model
from tests.server import Server, is_running, wait_for
from tests.streams import Stream

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(environment):
    command = [sys.executable, "-m", "lockstep.deploy.commands.demo"]
    with Server("-tp", "auto", "--dtype", "float32", command=command, environment=environment) as server:
        yield server
        print(server.log)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_ready_means_a_generation_has_passed_through_both_actors_and_the_first_chat_works(server, client):
    (group,) = server.groups()
    assert (group["state"], group["collective"]) == ("ready", "shm")
    assert group["steps"] > 0
    assert len({rank["pid"] for rank in group["ranks"]} - {group["controller_pid"]}) == 2
    assert all("ray::Worker" in psutil.Process(rank["pid"]).cmdline()[0] for rank in group["ranks"])
    assert len({rank["table_digest"] for rank in group["ranks"]} - {"0" * 16}) == 1

    reply = server.http.post("/v1/chat/completions", json={"messages": QUESTION, "seed": 1, "max_tokens": 4}).json()
    assert reply["model"] == chat_model() and reply["choices"][0]["message"]["content"]


def test_a_chat_model_answers_a_question_and_stops(client):
    hub.require(SMOLLM)
    reply = client.chat.completions.create(model=SMOLLM, messages=QUESTION, temperature=0, max_tokens=40)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"


def test_logprobs_are_those_of_transformers(server):
    assert largest_logprob_error(server, chat_model()) < 0.002


def test_a_streamed_chat_is_the_unstreamed_one(client):
    options = {"model": chat_model(), "messages": QUESTION, "seed": 3, "max_tokens": 12}
    whole = client.chat.completions.create(**options).choices[0].message.content
    chunks = client.chat.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


@pytest.mark.parametrize(
    ("logprobs", "echo", "n", "stop"), list(itertools.product([None, 2], [False, True], [1, 2], [None, " t"]))
)
def test_every_mix_of_options_streams_as_it_answers(client, logprobs, echo, n, stop):
    options = {"logprobs": logprobs, "echo": echo, "n": n, "stop": stop, "extra_body": {"ignore_eos": True}}
    options |= {"model": chat_model(), "prompt": "Café ☕ is", "seed": 7, "max_tokens": 6}
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    choices = client.completions.create(**options).choices
    assert len(choices) == n
    for whole in choices:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert "".join(chunk.text for chunk in own) == whole.text
        assert [chunk.finish_reason for chunk in own if chunk.finish_reason] == [whole.finish_reason]
        if logprobs:
            streamed = [value for chunk in own if chunk.logprobs for value in chunk.logprobs.token_logprobs]
            assert streamed == whole.logprobs.token_logprobs


def test_a_repeated_prompt_comes_from_the_cache_unless_its_salt_differs(server):
    def cached_tokens(**extra):
        reply = complete(server, prompt=PROSE[::-1], max_tokens=1, **extra)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens() == 0
    assert cached_tokens() >= 64
    assert cached_tokens(cache_salt="another tenant") == 0
    wait_until_idle(server)


def test_ctrl_c_in_mid_stream_leaves_no_process_segment_or_folder(server):
    processes = server.processes()
    rank = psutil.Process(server.groups()[0]["ranks"][0]["pid"])
    folder = Path(rank.environ()["HOME"])
    assert folder.is_dir()
    if psutil.LINUX:
        maps = Path(f"/proc/{rank.pid}/maps").read_text().splitlines()
        (segment,) = {line.split(None, 5)[5] for line in maps if "shm/lockstep" in line}
        assert "(deleted)" in segment
    stream = Stream(server.http, {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True})
    wait_for(lambda: stream.arrivals, "a token")
    os.killpg(server.process.pid, signal.SIGINT)
    server.process.wait(60)
    assert not stream.wait().done
    assert not list(filter(is_running, processes))
    assert not folder.exists()
    assert "Traceback" not in server.log
