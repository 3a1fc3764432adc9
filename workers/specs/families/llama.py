"""Llama 1 to 3.3, and the models that share its layout, such as SmolLM2."""

from dataclasses import replace

from lockstep.workers.errors import ModelError
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.family import Family, Source
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.rope import read_rope
from lockstep.workers.specs.sharding import QKV


def read_layout(config: Config, *, partial_rope: bool = False) -> ModelSpec:
    """Read what Llama shares with the families that descend from it. They add their own biases and windows."""
    config = config.with_defaults(max_position_embeddings=2048)
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"config.json: {heads} query heads cannot be grouped over {kv_heads} KV heads")
    head_size = config.size("head_dim", hidden_size // heads)
    rope = read_rope(config, head_size, partial=partial_rope)
    return ModelSpec(
        family=config.values["model_type"],
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        num_layers=config.size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        mlp_size=config.size("intermediate_size"),
        max_positions=max(config.size("max_position_embeddings", 2048), rope.context),
        norm="rms",
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=config.activation("hidden_act", "silu"),
        gated_mlp=True,
        tied_embeddings=config.flag("tie_word_embeddings", False),
        biased=frozenset(),
        rope_frequencies=rope.frequencies,
        rope_scale=rope.scale,
        long_rope=rope.long,
        dtype=config.dtype,
    )


def attention_biases(config: Config) -> frozenset[str]:
    return frozenset([*QKV, "attention_out"] if config.flag("attention_bias", False) else [])


def read_spec(config: Config) -> ModelSpec:
    mlp_biases = {"gate", "up", "down"} if config.flag("mlp_bias", False) else set()
    return replace(read_layout(config), biased=attention_biases(config) | mlp_biases)


FAMILY = Family(
    read_spec,
    prefix="model.",
    sources={
        "embedding": Source("embed_tokens"),
        "attention_norm": Source("layers.{layer}.input_layernorm"),
        "query": Source("layers.{layer}.self_attn.q_proj"),
        "key": Source("layers.{layer}.self_attn.k_proj"),
        "value": Source("layers.{layer}.self_attn.v_proj"),
        "query_norm": Source("layers.{layer}.self_attn.q_norm"),
        "key_norm": Source("layers.{layer}.self_attn.k_norm"),
        "attention_out": Source("layers.{layer}.self_attn.o_proj"),
        "mlp_norm": Source("layers.{layer}.post_attention_layernorm"),
        "gate": Source("layers.{layer}.mlp.gate_proj"),
        "up": Source("layers.{layer}.mlp.up_proj"),
        "down": Source("layers.{layer}.mlp.down_proj"),
        "final_norm": Source("norm"),
        "head": Source("lm_head"),
    },
)
