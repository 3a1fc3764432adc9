import numpy as np
import pytest
import torch

from lockstep.workers.backends.cuda import sampler
from lockstep.workers.batch import NON_FINITE
from lockstep.workers.errors import AbortedError, DigestMismatchError, ModelError
from lockstep.workers.planning.footprint import weight_bytes
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.protocol.sampling import SamplingParams
from tests.workers.backends.cuda.driving import GPT2, LLAMA, Driver
from tests.workers.backends.cuda.sampling_cases import pack_masks
from tests.workers.backends.cuda.twins import kv_cache

pytestmark = [pytest.mark.triton]

GREEDY = SamplingParams(temperature=0, logprobs=2)


def converse(driver):
    """Chunked prompts, a scored one, padded decodes and a reused slot, each launched before the last is read."""
    driver.admit(3, range(10, 24), GREEDY)
    driver.admit(0, [5, 6, 7], SamplingParams(temperature=0.3, top_p=0.8, seed=1, logprobs=1), score_from=1)
    driver.admit(4, [9], SamplingParams(temperature=0, repetition_penalty=1.5, frequency_penalty=1, logprobs=0))
    steps = [driver.launch(step) for step in ({3: 10}, {3: 4, 0: 3}, {0: 1, 4: 1, 3: 1}, {4: 1, 3: 1, 0: 1})]
    driver.admit(3, [8, 2], SamplingParams(top_k=5, seed=2, logprobs=0))
    steps += [driver.launch(step) for step in ({4: 1, 3: 2}, {3: 1})]
    return [driver.runner.finish(step) for step in steps]


def logprobs_in(results):
    return [entry.logprob for result in results for entries in result.logprobs.values() for entry in entries]


def bits(tensor):
    return tensor.clone().view(torch.int32)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LLAMA, {}),
        (LLAMA, {"enforce_eager": True, "kv_cache_dtype": "fp8"}),
        (GPT2, {"deterministic": True}),
    ],
    ids=["graphs", "eager with fp8", "deterministic"],
)
def test_a_small_model_generates_the_reference_tokens(tmp_path, model, options):
    found = converse(Driver(tmp_path, model, **options))
    expected = converse(Driver(tmp_path, model, backend="reference", **options))
    assert [result.tokens for result in found] == [result.tokens for result in expected]
    assert [result.digest for result in found] == [result.digest for result in expected]
    assert logprobs_in(found) == pytest.approx(logprobs_in(expected), abs=1e-4)


@pytest.fixture
def checkpoint(request, small_model):
    return small_model(request.param)


def assert_matches_past_the_window(folder, model, **options):
    """A scored prompt, then a decode for which the first block behind a window of 8 is null, and holds NaN."""
    results = []
    for backend in ("cuda", "reference"):
        driver = Driver(folder, model, backend=backend, **options)
        if backend == "cuda":
            kv_cache(driver.backend.ops).values.fill_(torch.nan)
        driver.admit(2, range(50, 61), GREEDY, score_from=9)
        results.append([driver.step({2: 11}), driver.step({2: 1})])
    found, expected = results
    assert [result.tokens for result in found] == [result.tokens for result in expected]
    assert len(logprobs_in(found)) == 4
    assert logprobs_in(found) == pytest.approx(logprobs_in(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("checkpoint", "quantization"),
    [
        *(("gemma2", "int8"), ("granite", "int4"), ("mixtral", "int4"), ("olmo2", "int8")),
        *(("gemma3_text", None), ("gpt_neox", None), ("qwen3_moe", None)),
    ],
    indirect=["checkpoint"],
)
def test_a_family_gives_the_reference_logprobs(tmp_path, checkpoint, quantization):
    """Between them, these use every operation that any family does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert_matches_past_the_window(checkpoint, None, quantization=quantization)


FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_published_format_gives_the_reference_logprobs(tmp_path, name):
    assert_matches_past_the_window(tmp_path, LLAMA | {"num_hidden_layers": 1, "quantization_config": FORMATS[name]})


@pytest.mark.parametrize("name", ["int8", "int4", *FORMATS])
def test_each_rank_holds_the_bytes_that_the_planner_counts(tmp_path, name):
    """Three ranks cut groups, and under activation order each meets all of them."""
    sizes = {"hidden_size": 768, "intermediate_size": 1600, "num_attention_heads": 12, "num_hidden_layers": 1}
    model, flag = (sizes | {"quantization_config": FORMATS[name]}, None) if name in FORMATS else (sizes, name)
    for rank in (0, 1):
        driver = Driver(tmp_path, LLAMA | model, Placement(rank, 3, threads=1), quantization=flag, dtype="float16")
        context = driver.runner.context
        planned = weight_bytes(context.spec, context.shard, context.config)
        assert driver.backend.weight_bytes == pytest.approx(planned, rel=0.05)


def test_right_drafts_give_the_tokens_of_plain_decoding_and_a_wrong_one_is_replaced(tmp_path):
    sampling = SamplingParams(temperature=0.05, frequency_penalty=2, seed=3)
    plain, driver = Driver(tmp_path, GPT2, backend="reference"), Driver(tmp_path, GPT2, max_draft_tokens=5)
    plain.admit(0, [4, 4], sampling)
    tokens = [plain.step({0: count}).tokens[0][0] for count in [2] + [1] * 6]
    for slot in (1, 3):
        driver.admit(slot, [4, 4], sampling)
    driver.step({1: 2, 3: 2})

    result = driver.step({1: 6, 3: 3}, {0: tokens[1:6], 1: [tokens[1], tokens[2] ^ 1]})

    assert len(driver.backend.ops.step.tokens) == 16, "the step was not padded to a graph's size"
    assert result.tokens == [tokens[1:7], tokens[1:3]]
    assert driver.backend.slots.tokens[3, 2:5].tolist() == tokens[:3]


def test_a_short_prefill_beside_a_decode_is_replayed_from_a_graph(tmp_path):
    results = []
    for backend in ("reference", "cuda"):
        driver = Driver(tmp_path, GPT2, backend=backend)
        driver.admit(0, [3], GREEDY)
        driver.admit(1, range(20, 37), GREEDY)
        results.append([driver.step({0: 1}), driver.step({0: 1, 1: 17})])
    assert len(driver.backend.ops.step.tokens) == 24, "the step was not padded to a graph's size"
    assert logprobs_in(results[1]) == pytest.approx(logprobs_in(results[0]), abs=1e-4)


def test_a_mask_may_come_after_the_forward_pass_and_binds_only_its_own_row(tmp_path):
    driver = Driver(tmp_path, GPT2)
    for slot in range(3):
        driver.admit(slot, [7], SamplingParams(temperature=0, logit_bias={9: 100}))
    first = driver.launch({0: 1, 1: 1, 2: 1})
    forwarded = driver.runner.forward(driver.plan({0: 1, 1: 1, 2: 1}))
    assert driver.runner.finish(first).tokens == [[9]] * 3
    masks = pack_masks(np.arange(203) == [[202], [31]])
    step = driver.runner.sample(forwarded, {0: masks[0].tobytes(), 2: masks[1].tobytes()})
    assert driver.runner.finish(step).tokens == [[202], [9], [31]]


def test_a_prompt_of_more_rows_than_get_logits_at_once_is_scored_whole(tmp_path):
    results = []
    for backend in ("cuda", "reference"):
        driver = Driver(tmp_path, GPT2, backend=backend)
        driver.admit(1, range(10), GREEDY, score_from=1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sampler, "_ROWS_AT_ONCE", 4)
            results.append(driver.step({1: 10}))
    assert results[0].tokens == results[1].tokens
    assert logprobs_in(results[:1]) == pytest.approx(logprobs_in(results[1:]), abs=1e-4)


@pytest.mark.parametrize("deterministic", [False, True])
def test_padded_rows_write_to_no_block_and_no_slot(tmp_path, deterministic):
    driver = Driver(tmp_path, GPT2, deterministic=deterministic)
    cache, tokens = kv_cache(driver.backend.ops).values.zero_(), driver.backend.slots.tokens
    for slot in range(4):
        driver.admit(slot, [7 + slot], GREEDY)
    driver.step(dict.fromkeys(range(4), 1))  # This leaves a live record where the next step has its padding.
    cache_before, tokens_before = bits(cache.add_(1)), tokens.clone()

    driver.step({3: 1, 1: 1, 2: 1})

    assert len(driver.backend.ops.step.tokens) == 4
    written = (bits(cache) != cache_before).any(dim=(0, 1, 3, 5)).nonzero().tolist()
    assert written == sorted([int(driver.tables.array[0, slot, 0]), 1] for slot in (1, 2, 3))
    assert set((tokens != tokens_before).nonzero()[:, 0].tolist()) <= {1, 2, 3}


def test_a_wrong_table_on_the_device_voids_the_step_before_it_touches_the_cache(tmp_path):
    driver = Driver(tmp_path, GPT2)
    driver.admit(2, [1, 2, 3, 4, 5], GREEDY)
    driver.step({2: 5})
    driver.backend.slots.tables[0, 2, 1] = 2**30
    cache_before = bits(kv_cache(driver.backend.ops).values)

    step = driver.launch({2: 1})

    with pytest.raises(DigestMismatchError, match="block tables on cpu"):
        driver.runner.finish(step)
    assert torch.equal(bits(kv_cache(driver.backend.ops).values), cache_before)
    assert step.samples.landing[8:12].view(torch.int32).item() == NON_FINITE


def test_a_step_of_an_aborted_epoch_gives_no_tokens_even_if_it_finished(tmp_path):
    driver = Driver(tmp_path, GPT2)
    driver.admit(0, [1], GREEDY)
    step = driver.launch({0: 1})
    driver.watch.set_aborted(True)
    for look in (step.samples.done, step.samples.wait):
        with pytest.raises(AbortedError):
            look()


def test_nothing_of_the_rehearsal_or_an_earlier_epoch_reaches_the_next(tmp_path):
    def first_tokens():
        driver.admit(0, [3, 4, 5], GREEDY)
        return [driver.step({0: 3}), driver.step({0: 1})]

    driver = Driver(tmp_path, GPT2, max_num_batched_tokens=6)
    before = first_tokens()
    driver.backend.rehearse()
    driver.begin_epoch()
    kv_cache(driver.backend.ops).values.fill_(torch.nan)
    assert first_tokens() == before
    driver.backend.close()


def test_the_interpreter_refuses_bfloat16(tmp_path):
    with pytest.raises(ModelError, match="bfloat16"):
        Driver(tmp_path, dtype="bfloat16")
