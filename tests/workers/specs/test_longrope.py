"""transformers takes longrope's long factors, at every position, once a sequence outgrows the original context."""

import numpy as np
import pytest

from tests import oracle
from tests.workers.accuracy import FLOAT32_TOLERANCE, random_prompts
from tests.workers.driving import request, worker_config
from tests.workers.thread_ranks import ThreadRanks

ORIGINAL = 128
TOKENS = random_prompts(211, [150])[0]


def largest_error(model, asked, generation):
    """Each token is judged by a pass of its own, as the factors depend on how long the sequence was then."""
    assert len(generation.tokens) == asked.max_tokens
    tokens = asked.tokens + generation.tokens
    wanted = [oracle.logprobs(model, tokens[:end])[-1, tokens[end]] for end in range(asked.prompt_len, len(tokens))]
    return np.abs(np.subtract([entry.logprob for entry in generation.logprobs], wanted)).max()


def requests_of(*lengths):
    return [request(str(length), TOKENS[:length], 6, seed=length, logprobs=0) for length in lengths]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_short_long_and_crossing_sequences_in_one_batch_each_take_their_own_factors(small_model, backend):
    model, requests = small_model("phi3"), requests_of(20, ORIGINAL - 3, ORIGINAL, ORIGINAL + 1, 150)
    with ThreadRanks(2, worker_config(model, max_model_len=256, backend=backend)) as ranks:
        for asked, generation in zip(requests, ranks.generate(requests), strict=True):
            assert largest_error(model, asked, generation) < FLOAT32_TOLERANCE


def test_the_prefix_cache_is_shared_only_by_sequences_with_the_same_factors(small_model):
    model, cached = small_model("phi3"), []
    with ThreadRanks(1, worker_config(model, max_model_len=256)) as ranks:
        for asked in requests_of(100, 140, 70, 150):
            (generation,) = ranks.generate([asked])
            assert largest_error(model, asked, generation) < FLOAT32_TOLERANCE
            cached.append(generation.cached_tokens)
    assert cached == [0, 0, 64, 128]
