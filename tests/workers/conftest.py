import functools

import pytest

from tests import oracle

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """From a `model_type` to the folder of its entry in `oracle.SMALL_MODELS`."""
    return functools.cache(lambda model_type: oracle.save_random(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def nine_heads(tmp_path_factory):
    """A Llama with every option on, a vocabulary of 211, and no size that a vector divides."""
    return oracle.save_random_llama(
        tmp_path_factory.mktemp("nine_heads"),
        hidden_size=90,
        intermediate_size=157,
        num_attention_heads=9,
        num_key_value_heads=3,
        head_dim=14,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=False,
        rope_parameters=dict(LLAMA3_ROPE),
    )
