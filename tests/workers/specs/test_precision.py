"""Default types, and those that a flag asks for, on checkpoints with outliers."""

import pytest

from lockstep.workers.errors import ModelError
from lockstep.workers.planning.precision import compute_dtype_name
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.families import read_spec
from tests import oracle
from tests.workers import outliers
from tests.workers.accuracy import SIXTEEN_BIT_TOLERANCE, measure, random_prompts
from tests.workers.driving import LoneRank, worker_config

PROMPTS = random_prompts(211, (17, 100))
FP8 = {"backend": "reference", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return outliers.save_qwen2(tmp_path_factory.mktemp("qwen2"))


def error_of(model, **options):
    with LoneRank(worker_config(model, **options)) as rank:
        return measure(rank, model, PROMPTS)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "auto"}, SIXTEEN_BIT_TOLERANCE),
        ({"backend": "reference", "dtype": "float16"}, SIXTEEN_BIT_TOLERANCE),
        ({"backend": "reference", "dtype": "bfloat16"}, 0.3),  # As bfloat16 is with no outliers.
        (FP8, 1.0),  # As fp8 is with no outliers.
    ],
    ids=["cpu", "float16", "bfloat16", "fp8"],
)
def test_qwen2s_large_key_bias_costs_no_accuracy(qwen2, options, tolerance):
    assert error_of(qwen2, **options) < tolerance


def test_gpt_neox_is_computed_in_float32_on_a_gpu_unless_a_flag_says_otherwise(tmp_path):
    spec = read_spec(oracle.save_random(tmp_path, "gpt_neox", dtype="float16"))
    assert compute_dtype_name(spec, WorkerConfig(None, 64, device="cuda")) == "float32"
    assert compute_dtype_name(spec, WorkerConfig(None, 64, device="cuda", dtype="float16")) == "float16"


@pytest.mark.parametrize("factor", [2.0**11, 2.0**-13], ids=["beyond 448", "below e4m3's least"])
def test_an_fp8_cache_is_as_accurate_whatever_the_size_of_keys_and_values(tmp_path, factor):
    plain = oracle.save_random_llama(tmp_path / "plain")
    scaled = outliers.scale_cache(oracle.save_random_llama(tmp_path / "scaled"), factor)
    assert error_of(scaled, **FP8) == pytest.approx(error_of(plain, **FP8), rel=0.01)


def test_an_fp8_cache_is_refused_where_it_would_give_wrong_answers(small_model, tmp_path):
    with pytest.raises(ModelError, match="gpt_neox needs float32"):
        error_of(small_model("gpt_neox"), **FP8)

    def turn_quickly(tensors):
        tensors["model.layers.1.self_attn.k_proj.bias"][0] = 300

    with pytest.raises(ModelError, match=r"bias reaches \d+ in layer 1"):
        error_of(outliers.edit(outliers.save_qwen2(tmp_path), turn_quickly), **FP8)
