"""What several modules ask of a running server."""

import numpy as np

from tests import oracle
from tests.server import wait_for
from tests.streams import Stream

PROSE = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote the weather in a "
    "book that nobody else would ever read. In 1893 a storm took the boathouse, and he wrote only: wind, west."
)


def complete(server, **body):
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def largest_logprob_error(server, model):
    """Compare the logprobs of a prompt, of sampled tokens and of their alternatives with transformers'."""
    options = {"echo": True, "logprobs": 3, "return_tokens_as_token_ids": True, "ignore_eos": True}
    logprobs = complete(server, prompt=PROSE, max_tokens=12, seed=1, **options)["choices"][0]["logprobs"]
    tokens = [token_id(name) for name in logprobs["tokens"]]
    assert len(tokens) > 50
    truth = oracle.logprobs(model, tokens)
    errors = [
        abs(value - row[token_id(name)])
        for row, token, own, top in zip(
            truth, logprobs["tokens"][1:], logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=False
        )
        for name, value in [(token, own), *top.items()]
    ]
    print(f"largest logprob error of {model}: {np.max(errors):.5f}")
    return np.max(errors)


def token_id(name):
    return int(name.removeprefix("token_id:"))


def wait_until_idle(server):
    def is_idle():
        return all(g["kv_blocks_in_use"] == g["running"] == g["waiting"] == 0 for g in server.groups())

    wait_for(is_idle, "every block to be freed", 20)


def eight_requests(max_tokens=48):
    """Seeded and sampled, with several choices, penalties and stop strings among them."""
    extras = [{}, {"n": 2}, {"frequency_penalty": 0.8}, {"repetition_penalty": 1.3, "presence_penalty": 0.5}]
    extras += [{"stop": [" and the", "?!"]}, {"top_p": 0.9, "top_k": 50}, {"n": 2, "stop": ["ing t"]}, {"logprobs": 2}]
    common = {"temperature": 0.9, "max_tokens": max_tokens, "ignore_eos": True}
    return [{"prompt": PROSE[: 30 + 11 * seed], "seed": seed, **common, **extra} for seed, extra in enumerate(extras)]


def stream_through(server, bodies, fault=None):
    """Stream all of `bodies` at once, calling `fault` when every one has begun and at least half are running."""
    streams = [Stream(server.http, body) for body in bodies]
    if fault is not None:
        wait_for(lambda: all(len(s.arrivals) >= 2 or not s.is_alive() for s in streams), "the streams to begin")
        assert sum(stream.is_alive() for stream in streams) >= len(streams) / 2
        fault()
    return [stream.wait().outcome for stream in streams]
