"""Requests with adapters, and requests that pool, over real rank processes of which one is killed."""

import os
import signal

import numpy as np

from tests import peft_oracle
from tests.controller.test_faults import generate_through, outcomes, pids
from tests.workers import pooling
from tests.workers.accuracy import random_prompts
from tests.workers.adapters.driving import requests_for
from tests.workers.driving import group_of, worker_config


def run_twice(worker, requests):
    """The first run loses a rank."""
    with group_of(2, worker) as group:
        disturbed = generate_through(group, requests, lambda: os.kill(pids(group)[1], signal.SIGKILL))
        assert group.status().recoveries == 1
        return disturbed, group.generate(requests)


def test_adapters_give_the_same_text_after_a_killed_rank(worker, tmp_path):
    base = worker.model.name
    folders = [peft_oracle.save_adapter(tmp_path / str(seed), base, seed) for seed in range(3)]
    requests = requests_for(base, [None, *folders], max_tokens=200, score_from=None)
    disturbed, calm = run_twice(worker_config(base, max_model_len=256, enable_lora=True, max_loras=2), requests)
    assert outcomes(disturbed) == outcomes(calm)
    assert len({tuple(each.tokens) for each in calm}) == len(requests)


def test_embeddings_are_the_same_after_a_killed_rank(tmp_path):
    pooling.save_random(tmp_path, "bert")
    worker = pooling.pooling_config(tmp_path, method="mean")
    disturbed, calm = run_twice(worker, pooling.requests_for(worker, random_prompts(211, [50, 20, 64] * 100)))
    assert np.array_equal(*(np.stack([each.pooled for each in run]) for run in (disturbed, calm)))
