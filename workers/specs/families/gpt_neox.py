"""GPT-NeoX and Pythia: attention beside the MLP, partial RoPE, and queries, keys and values stored head by head."""

from dataclasses import replace

from lockstep.workers.layers.attention import QKV
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.families import llama
from lockstep.workers.specs.family import Family, Source
from lockstep.workers.specs.model import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(hidden_act="gelu", attention_bias=True).with_values(
        head_dim=config.head_size("hidden_size", "num_attention_heads"),
        num_key_value_heads=None,
        rope_theta=config.number("rotary_emb_base", 10_000),
        partial_rotary_factor=config.number("rotary_pct", 0.25),
    )
    spec = llama.read_model(
        config,
        llama.with_biases(llama.read_attention(config, partial_rope=True), config),
        replace(llama.read_mlp(config), gated=False, biased=True),
        NormSpec("layer", config.number("layer_norm_eps", 1e-5)),
    )
    return replace(spec.with_layers(parallel=config.flag("use_parallel_residual", True)), needs_float32=True)


FAMILY = Family(
    read_spec,
    prefix="gpt_neox.",
    sources={
        "embedding": Source("embed_in"),
        "attention_norm": Source("layers.{layer}.input_layernorm"),
        **dict.fromkeys(QKV, Source("layers.{layer}.attention.query_key_value", fused=QKV, interleaved=True)),
        "attention_out": Source("layers.{layer}.attention.dense"),
        "mlp_norm": Source("layers.{layer}.post_attention_layernorm"),
        "up": Source("layers.{layer}.mlp.dense_h_to_4h"),
        "down": Source("layers.{layer}.mlp.dense_4h_to_h"),
        "final_norm": Source("final_layer_norm"),
        "head": Source("embed_out", aliases=("lm_head",)),
    },
)
