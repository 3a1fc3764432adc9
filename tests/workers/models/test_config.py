"""Reading `config.json`: its spellings, and what is refused."""

import json

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from workers.errors import ModelError
from workers.models.families import read_spec

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 131072,
}
THETA = {"rope_theta": 500000.0}
SCALING = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

SPELLINGS = {
    "plain": [
        THETA,
        {**THETA, "rope_scaling": None},
        {**THETA, "rope_scaling": {"type": "default"}},
        {**THETA, "rope_scaling": {"rope_type": "default"}},
        {"rope_parameters": {**THETA, "rope_type": "default"}, "rope_scaling": None},
    ],
    "llama3": [
        {**THETA, "rope_scaling": {"type": "llama3", **SCALING}},
        {**THETA, "rope_scaling": {"rope_type": "llama3", **SCALING}},
        {"rope_parameters": {**THETA, "rope_type": "llama3", **SCALING}},
    ],
    "llama3 without a blend": [{**THETA, "rope_scaling": {"rope_type": "llama3", **SCALING, "high_freq_factor": 1.0}}],
    "unstated": [{}, {"rope_parameters": None}, {"rope_theta": 10000}],
}


@pytest.fixture
def spec_of(tmp_path):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_spec(tmp_path)

    return read


@pytest.mark.parametrize("kind", SPELLINGS)
def test_every_spelling_of_rope_gives_one_model_with_the_frequencies_of_transformers(spec_of, tmp_path, kind):
    specs = set()
    for spelling in SPELLINGS[kind]:
        specs.add(spec := spec_of(LLAMA | spelling))
        expected = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path)).inv_freq
        np.testing.assert_allclose(spec.rope_frequencies, expected, rtol=1e-6)
    assert len(specs) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "pear"}, "model_type 'pear' is not supported; these are: .*llama"),
        ({"model_type": None}, "model_type"),
        ({"rope_scaling": {"type": "pear"}}, "'pear' is not supported; these are: .*llama3"),
        ({"rope_parameters": {"rope_type": "pear"}}, "'pear' is not supported"),
        ({"rope_scaling": "llama3"}, "RoPE settings must be an object"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "llama3", **SCALING, "high_freq_factor": 0.5}}, "high_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 7}, "even head size, not 7"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"num_key_value_heads": 3}, "4 query heads .* 3 KV heads"),
        ({"vocab_size": "100"}, "vocab_size must be a positive integer"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"mlp_bias": "false"}, "mlp_bias must be true or false"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "n_embd": 50, "n_head": 4}, "n_embd 50 .* 4 heads"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_naming_the_key(spec_of, change, reason):
    with pytest.raises(ModelError, match=reason):
        spec_of(LLAMA | change)


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "cannot read"), (b'{"a": ', "not valid JSON"), (b"[]", "object")]
)
def test_an_unreadable_config_is_refused_naming_the_file(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=reason) as refusal:
        read_spec(tmp_path)
    assert str(tmp_path / "config.json") in str(refusal.value)
