"""Without `--url` or a cluster: the real ingress, router, controllers and ranks, on a tiny model."""

import json
import os
import subprocess

import psutil
import pytest

from tests import oracle
from tests.chat_tokenizer import write_chat_tokenizer
from tests.deploy.batch.files import line
from tests.deploy.clients.stand_in import spawn, wait_until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_tokenizer(oracle.save_random_llama(tmp_path_factory.mktemp("model"), vocab_size=49152))


def flags(model):
    return [model, "--device", "cpu", "--backend", "reference", "--dtype", "float32"]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_run_leaves_no_rank_and_two_groups_finish_it_with_the_right_tokens(model, files):
    prompts = [[number, 7, 9] for number in range(100, 140)]
    body = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    chat = {"custom_id": "chat", "url": "/v1/chat/completions"}
    files.write(
        *(line(str(prompt[0]), prompt=prompt, **body) for prompt in prompts),
        json.dumps(chat | {"body": body | {"messages": [{"role": "user", "content": "Hi"}]}}),
        json.dumps({"custom_id": "response", "url": "/v1/responses", "body": body | {"input": "Hi"}}),
        line("too long", max_tokens=999),
    )
    environment = os.environ | {"RAY_ADDRESS": "", "VLLM_API_KEY": "for-servers", "PYTHONPROFILEIMPORTTIME": "1"}
    command, options = ["batch", *flags(model), *files.flags], {"env": environment, "stderr": subprocess.DEVNULL}
    with spawn(*command, "--concurrency", 1, "--spare-workers", 0, **options) as process:
        wait_until(lambda: files.count() or process.poll() is not None)
        ranks = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: all(map(is_gone, ranks)))
    assert len(ranks) == 1 and 0 < files.count() < len(prompts)

    with spawn(*command, "-dp", 2, env=environment, stderr=subprocess.PIPE, text=True) as process:
        messages = process.stderr.read()
        assert process.wait() == 3, messages
    assert "ERROR" not in messages and " POST " not in messages
    assert messages.count("ready on 1 rank") == 2
    assert " ray\n" not in messages and " fastapi\n" in messages, "Ray was imported"
    *completions, chatted, responded, refused = files.rows()
    for prompt, row in zip(prompts, completions, strict=True):
        tokens = row["response"]["body"]["choices"][0]["token_ids"]
        assert tokens == oracle.logprobs(model, prompt + tokens)[2:-1].argmax(-1).tolist() and len(tokens) == 6
    assert chatted["response"]["body"]["choices"][0]["message"]["role"] == "assistant"
    said = responded["response"]["body"]["output"][0]["content"][0]["text"]
    assert said == chatted["response"]["body"]["choices"][0]["message"]["content"]
    assert refused["error"]["code"] == "context_length_exceeded"


def test_ranks_that_cannot_start_end_the_run_with_the_cause_and_no_row(model, files, lockstep):
    files.write(line("a"))
    children = set(psutil.Process().children())
    result = lockstep("batch", *flags(model), *files.flags, "--kv-cache-memory-bytes", 1)
    assert (result.returncode, files.count()) == (1, 0)
    assert "lockstep: could not start" in result.stderr and "KV" in result.stderr
    assert set(psutil.Process().children()) <= children
