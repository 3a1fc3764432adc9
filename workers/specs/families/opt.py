"""OPT: GPT-2's maths under other names, with ReLU, and two unused rows before its positions."""

from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.family import Family, Source
from lockstep.workers.specs.model import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    # Of the published sizes, only 350M norms after each block and narrows its embedding.
    config.require("do_layer_norm_before", True)
    config.require("word_embed_proj_dim", hidden_size)
    config.require("_remove_final_layer_norm", False)
    config.require("layer_norm_elementwise_affine", True)
    biased, norm = config.flag("enable_bias", True), NormSpec("layer", 1e-5)
    head_size = config.head_size("hidden_size", "num_attention_heads")
    attention = Attention(heads, heads, head_size, qkv_bias=biased, out_bias=biased)
    mlp = Mlp(config.size("ffn_dim"), config.activation("activation_function", "relu"), gated=False, biased=biased)
    return ModelSpec(
        family="opt",
        vocab_size=config.size("vocab_size", 50272),
        hidden_size=hidden_size,
        max_positions=config.size("max_position_embeddings", 2048),
        layers=(LayerSpec(attention, mlp, norm),) * config.size("num_hidden_layers"),
        final_norm=norm,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        learned_positions=True,
        dtype=config.dtype,
    )


FAMILY = Family(
    read_spec,
    prefix="model.",
    sources={
        "embedding": Source("decoder.embed_tokens"),
        "positions": Source("decoder.embed_positions", skipped_rows=2),
        "attention_norm": Source("decoder.layers.{layer}.self_attn_layer_norm"),
        "query": Source("decoder.layers.{layer}.self_attn.q_proj"),
        "key": Source("decoder.layers.{layer}.self_attn.k_proj"),
        "value": Source("decoder.layers.{layer}.self_attn.v_proj"),
        "attention_out": Source("decoder.layers.{layer}.self_attn.out_proj"),
        "mlp_norm": Source("decoder.layers.{layer}.final_layer_norm"),
        "up": Source("decoder.layers.{layer}.fc1"),
        "down": Source("decoder.layers.{layer}.fc2"),
        "final_norm": Source("decoder.final_layer_norm"),
        "head": Source("lm_head"),
    },
)
