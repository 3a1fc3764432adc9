"""A wrong kernel costs its own operation's speed, and never changes an answer."""

import os
import signal

import numpy as np
import transformers

from tests import oracle, planting
from tests.server import Server, wait_for

PROMPT = list(range(5, 45))


def test_a_wrong_kernel_and_one_that_does_not_compile_are_named_and_change_no_token(environment, tmp_path):
    model = oracle.save_random_llama(tmp_path / "llama", vocab_size=50_257)
    source = planting.plant(tmp_path / "source", planting.WRONG_ACTIVATE, planting.UNCOMPILABLE_ADD_NORM)
    environment = environment | {"PYTHONPATH": os.pathsep.join([str(source), environment["PYTHONPATH"]])}

    tokens = list(PROMPT)
    for _ in range(8):
        tokens.append(int(oracle.logprobs(model, tokens)[-1].argmax()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(oracle.model_folder(oracle.DISTILGPT2))

    def assert_right(server):
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
        (choice,) = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        assert choice["text"] == tokenizer.decode(tokens[-8:])
        wanted = oracle.logprobs(model, tokens)[-9:-1].max(1)
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], wanted, atol=0.002)

    flags = ["--tokenizer", oracle.DISTILGPT2, "-tp", "2"]
    with Server(str(model), *flags, environment=environment, folder=source) as server:
        assert_right(server)
        group = server.ready_group()
        reasons = {each["operation"]: each["reason"] for each in group["failed_kernels"]}
        assert (group["backend"], group["collective"], set(reasons)) == ("cpu", "shm", {"activate", "add_norm"})
        assert "where PyTorch gives" in reasons["activate"]
        assert "TypingError" in reasons["add_norm"]
        for operation in ("activate", "add_norm"):
            wait_for(lambda: f"`{operation}` failed its check" in server.log, "the log")  # noqa: B023
        wait_for(lambda: "slower than a kernel: activate, add_norm\n" in server.log, "the log")

        os.kill(group["ranks"][1]["pid"], signal.SIGKILL)
        assert_right(server)
        assert server.ready_group()["failed_kernels"] == group["failed_kernels"]
