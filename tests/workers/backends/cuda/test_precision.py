import pytest

from tests import oracle
from tests.workers import outliers
from tests.workers.accuracy import FLOAT32_TOLERANCE, SIXTEEN_BIT_TOLERANCE, measure, random_prompts
from tests.workers.driving import LoneRank, request, worker_config
from tests.workers.specs.test_longrope import largest_error

pytestmark = [pytest.mark.triton]

CUDA = {"backend": "cuda", "max_num_batched_tokens": 32}


def error_of(model, **options):
    with LoneRank(worker_config(model, **CUDA | options)) as rank:
        return measure(rank, model, random_prompts(211, [20]), max_tokens=2)


def test_qwen2s_large_key_bias_costs_no_accuracy_in_16_bits(tmp_path):
    assert error_of(outliers.save_qwen2(tmp_path), dtype="float16") < SIXTEEN_BIT_TOLERANCE


def test_an_fp8_cache_holds_keys_and_values_beyond_448(tmp_path):
    plain = oracle.save_random_llama(tmp_path / "plain")
    scaled = outliers.scale_cache(oracle.save_random_llama(tmp_path / "scaled"), 2.0**11)
    assert error_of(scaled, kv_cache_dtype="fp8") == pytest.approx(error_of(plain, kv_cache_dtype="fp8"), rel=0.01)


def test_a_sequence_that_crosses_longropes_switch_takes_the_long_factors_from_then_on(tmp_path):
    model = oracle.save_random(tmp_path, "phi3", original_max_position_embeddings=8)
    asked = request("crossing", list(range(7)), 4, logprobs=0, seed=0)
    with LoneRank(worker_config(model, **CUDA)) as rank:
        assert largest_error(model, asked, *rank.generate([asked])) < FLOAT32_TOLERANCE
