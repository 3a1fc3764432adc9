"""Every family, as a small random checkpoint that transformers saved, against transformers."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from lockstep.workers.loading.checkpoint import SINGLE_FILE
from lockstep.workers.specs.families import FAMILIES
from tests import oracle
from tests.workers.accuracy import (
    ALTERNATIVES,
    FLOAT32_TOLERANCE,
    SIXTEEN_BIT_TOLERANCE,
    largest_error,
    measure,
    random_prompts,
)
from tests.workers.driving import LoneRank, group_of, request, worker_config
from tests.workers.thread_ranks import ThreadRanks

PROMPTS = random_prompts(211, (1, 17, 40))
SMALL_STEPS = {"block_size": 4, "max_num_batched_tokens": 19}
YARN_IN_WINDOWS = {
    "sliding_attention": {
        "rope_type": "yarn",
        "rope_theta": 50.0,
        "factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "full_attention": {"rope_type": "default", "rope_theta": 2000.0},
}


def continuations(prompts, max_tokens=4):
    """A prompt that is not scored may come from the prefix cache."""
    return [
        request(f"again{index}", prompt, max_tokens, seed=index, logprobs=ALTERNATIVES)
        for index, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_in_chunks_and_from_the_cache(small_model, family, size, backend):
    model, again = small_model(family), continuations([[*PROMPTS[-1][:38], 5, 6]], 2)
    with ThreadRanks(size, worker_config(model, backend=backend, **SMALL_STEPS)) as ranks:
        assert measure(ranks, model, PROMPTS, max_tokens=3) < FLOAT32_TOLERANCE
        generations = ranks.generate(again)
    assert generations[0].cached_tokens == 36
    assert largest_error(model, again, generations) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
        ("gpt_neox", {"rotary_pct": 0.3}),  # Three of a head's ten values.
        ("gemma3_text", {"sliding_window": 4096}),  # Longer than the context, yet its layers keep their own RoPE.
        ("gemma3_text", {"rope_parameters": YARN_IN_WINDOWS}),
        ("olmo2", {"attention_bias": True, "num_key_value_heads": 3}),  # Both ranks hold the second KV head.
        ("opt", {"enable_bias": False, "tie_word_embeddings": False}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8, "num_experts_per_tok": 7}),
    ],
)
def test_a_family_matches_with_its_other_settings(tmp_path, family, change):
    model = oracle.save_random(tmp_path, family, **change)
    with ThreadRanks(2, worker_config(model, **SMALL_STEPS)) as ranks:
        assert measure(ranks, model, PROMPTS, max_tokens=3) < FLOAT32_TOLERANCE


def test_keys_as_large_as_pythias_match_at_the_default_dtype(small_model, tmp_path):
    """A bias on the part of a key that does not rotate cancels in the softmax, unless the keys are rounded."""
    model = shutil.copytree(small_model("gpt_neox"), tmp_path / "model")
    tensors = load_file(model / SINGLE_FILE)
    tensors["gpt_neox.layers.1.attention.query_key_value.bias"].reshape(6, 3, 10)[:, 1, 4:] += 2000
    save_file(tensors, model / SINGLE_FILE)
    with LoneRank(worker_config(model, dtype="auto")) as rank:
        assert measure(rank, model, PROMPTS, max_tokens=3) < SIXTEEN_BIT_TOLERANCE


def test_an_older_spelling_of_rope_gives_the_same_logits(small_model, tmp_path):
    model = small_model("qwen3")
    config = json.loads((model / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with LoneRank(worker_config(tmp_path)) as rank:
        assert measure(rank, model, PROMPTS, max_tokens=3) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_prompts_below_at_and_past_the_window_match_in_chunks_of_five(small_model, family, caching):
    model, longest = small_model(family), random_prompts(211, [50])[0]
    prompts = [longest[:length] for length in (oracle.WINDOW - 1, oracle.WINDOW, oracle.WINDOW + 1, 50)]
    worker = worker_config(model, block_size=4, max_num_batched_tokens=5)
    with ThreadRanks(1, worker, enable_prefix_caching=caching) as rank:
        assert measure(rank, model, prompts, max_tokens=4) < FLOAT32_TOLERANCE
        generations = rank.generate(again := continuations(prompts))
    assert [each.cached_tokens for each in generations] == ([4, 4, 8, 48] if caching else [0] * 4)
    assert largest_error(model, again, generations) < FLOAT32_TOLERANCE


def test_nothing_of_one_generation_reaches_the_next_in_a_pool_smaller_than_either(tmp_path):
    model = oracle.save_random(tmp_path, "mistral", vocab_size=32_001, sliding_window=32)
    worker = worker_config(model, block_size=4, max_num_batched_tokens=8)
    with group_of(2, worker, num_blocks_override=12) as group:
        runs = []
        for max_tokens in (19, 29, 110, 19, 29, 110):
            asked = continuations([[32_000, 7, 0]], max_tokens)
            runs.append(group.generate(asked))
            assert largest_error(model, asked, runs[-1]) < FLOAT32_TOLERANCE
        assert runs[:3] == runs[3:]
        assert group.status().kv_blocks_in_use == 0


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_mixture_gives_a_request_the_same_bits_alone_and_in_a_batch(small_model, family):
    requests = continuations(PROMPTS)
    with ThreadRanks(2, worker_config(small_model(family)), enable_prefix_caching=False) as ranks:
        assert ranks.generate(requests) == [ranks.generate([each])[0] for each in requests]
