"""Every family, as a small random checkpoint that transformers saved, against transformers."""

import pytest

from tests.workers.accuracy import FLOAT32_TOLERANCE, measure, random_prompts
from tests.workers.driving import worker_config
from tests.workers.thread_ranks import ThreadRanks
from workers.models.families import FAMILIES

PROMPTS = random_prompts(211, (1, 17, 40))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_in_chunks_and_from_the_cache(small_model, family, size, backend):
    model = small_model(family)
    with ThreadRanks(size, worker_config(model, backend=backend, block_size=4, max_num_batched_tokens=19)) as ranks:
        assert measure(ranks, model, PROMPTS, max_tokens=4) < FLOAT32_TOLERANCE
