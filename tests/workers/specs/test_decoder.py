"""Small random models against transformers, in the shapes that real ones do not have."""

import pytest

from tests import oracle
from tests.workers.accuracy import FLOAT32_TOLERANCE, SIXTEEN_BIT_TOLERANCE, measure, random_prompts
from tests.workers.driving import LoneRank, group_of, request, worker_config

PROMPTS = random_prompts(211)


@pytest.mark.parametrize("size", [4, 9])
def test_nine_heads_match_on_ranks_that_share_kv_heads(nine_heads, size):
    with group_of(size, worker_config(nine_heads, max_num_batched_tokens=50), check_kernels=size == 4) as group:
        assert measure(group, nine_heads, PROMPTS) < FLOAT32_TOLERANCE
        assert group.status().failed_kernels == []


def test_eight_heads_match_on_more_ranks_than_kv_heads(tmp_path):
    model = oracle.save_random_llama(tmp_path, num_attention_heads=8, num_key_value_heads=2, tie_word_embeddings=True)
    with group_of(4, worker_config(model)) as group:
        assert measure(group, model, PROMPTS) < FLOAT32_TOLERANCE


def test_ranks_match_over_gloo(nine_heads):
    with group_of(2, worker_config(nine_heads), collective="gloo") as group:
        assert measure(group, nine_heads, PROMPTS) < FLOAT32_TOLERANCE
        assert group.status().collective == "gloo"


def test_ranks_of_several_threads_match(nine_heads):
    with group_of(2, worker_config(nine_heads), threads_per_rank=3) as group:
        assert measure(group, nine_heads, PROMPTS) < FLOAT32_TOLERANCE
        assert [rank.threads for rank in group.status().ranks] == [3, 3]


def test_the_reference_back_end_matches_on_two_ranks(nine_heads):
    with group_of(2, worker_config(nine_heads, backend="reference", max_num_batched_tokens=50)) as group:
        assert measure(group, nine_heads, PROMPTS) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("block_size", [1, 5, 16, 23, 48])
def test_any_block_size_matches(nine_heads, backend, block_size):
    with LoneRank(worker_config(nine_heads, backend=backend, block_size=block_size, max_num_batched_tokens=29)) as rank:
        assert measure(rank, nine_heads, PROMPTS) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("head_size", [2, 6, 16, 34, 80, 128])
def test_any_even_head_size_matches_with_rope(tmp_path, head_size):
    model = oracle.save_random_llama(tmp_path, head_dim=head_size, num_key_value_heads=1)
    with LoneRank(worker_config(model, block_size=7), threads=2) as rank:
        assert measure(rank, model, PROMPTS) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("tied", [True, False])
def test_gpt2_matches_with_an_odd_head_size(tmp_path, backend, tied):
    model = oracle.save_random_gpt2(tmp_path, n_embd=51, n_head=3, n_inner=77, tie_word_embeddings=tied)
    with LoneRank(worker_config(model, backend=backend)) as rank:
        assert measure(rank, model, PROMPTS) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", FLOAT32_TOLERANCE), ("auto", SIXTEEN_BIT_TOLERANCE)])
@pytest.mark.parametrize("save", [oracle.save_random_llama, oracle.save_random_gpt2])
def test_weights_match_however_they_are_stored(tmp_path, save, stored, dtype, tolerance):
    model = save(tmp_path, dtype=stored)
    with LoneRank(worker_config(model, dtype=dtype)) as rank:
        assert measure(rank, model, PROMPTS) < tolerance


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("prompt_len", "max_tokens"), [(63, 1), (64, 0), (5, 59)])
def test_the_last_position_of_the_context_matches(tmp_path, backend, prompt_len, max_tokens):
    model = oracle.save_random_gpt2(tmp_path, n_positions=64)
    with LoneRank(worker_config(model, backend=backend, max_model_len=64, max_num_seqs=1)) as rank:
        assert measure(rank, model, random_prompts(211, [prompt_len]), max_tokens) < FLOAT32_TOLERANCE


def test_dummy_weights_generate_from_the_config_alone(nine_heads, tmp_path):
    (tmp_path / "config.json").write_bytes((nine_heads / "config.json").read_bytes())
    with LoneRank(worker_config(tmp_path, load_format="dummy")) as rank:
        (generation,) = rank.generate([request("a", [1, 2, 3], 10)])
    assert (len(generation.tokens), generation.error) == (10, None)
