"""Llama 1 to 3.3, and the models that share its layout, such as SmolLM2."""

from workers.errors import ModelError
from workers.models.config import Config
from workers.models.family import Family, Source
from workers.models.rope import read_frequencies
from workers.models.spec import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"config.json: {heads} query heads cannot be grouped over {kv_heads} KV heads")
    head_size = config.size("head_dim", hidden_size // heads)
    biased: set[str] = set()
    if config.flag("attention_bias", False):
        biased |= {"query", "key", "value", "attention_out"}
    if config.flag("mlp_bias", False):
        biased |= {"gate", "up", "down"}
    return ModelSpec(
        family="llama",
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        num_layers=config.size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        mlp_size=config.size("intermediate_size"),
        max_positions=config.size("max_position_embeddings", 2048),
        norm="rms",
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=config.activation("hidden_act", "silu"),
        gated_mlp=True,
        tied_embeddings=config.flag("tie_word_embeddings", False),
        biased=frozenset(biased),
        rope_frequencies=read_frequencies(config, head_size),
        dtype=config.dtype,
    )


FAMILY = Family(
    read_spec,
    prefix="model.",
    sources={
        "embedding": Source("embed_tokens"),
        "attention_norm": Source("layers.{layer}.input_layernorm"),
        "query": Source("layers.{layer}.self_attn.q_proj"),
        "key": Source("layers.{layer}.self_attn.k_proj"),
        "value": Source("layers.{layer}.self_attn.v_proj"),
        "attention_out": Source("layers.{layer}.self_attn.o_proj"),
        "mlp_norm": Source("layers.{layer}.post_attention_layernorm"),
        "gate": Source("layers.{layer}.mlp.gate_proj"),
        "up": Source("layers.{layer}.mlp.up_proj"),
        "down": Source("layers.{layer}.mlp.down_proj"),
        "final_norm": Source("norm"),
        "head": Source("lm_head"),
    },
)
