"""GPT-2: biases everywhere, learned positions, and matrices stored transposed."""

from lockstep.workers.layers.attention import QKV, Attention
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.family import Family, Source
from lockstep.workers.specs.model import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config = config.with_defaults(n_embd=768, n_head=12)
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    attention = Attention(heads, heads, config.head_size("n_embd", "n_head"), qkv_bias=True, out_bias=True)
    activation = config.activation("activation_function", "gelu_new")
    mlp = Mlp(config.size("n_inner", 4 * hidden_size), activation, gated=False, biased=True)
    norm = NormSpec("layer", config.number("layer_norm_epsilon", 1e-5))
    return ModelSpec(
        family="gpt2",
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=hidden_size,
        max_positions=config.size("n_positions", 1024),
        layers=(LayerSpec(attention, mlp, norm),) * config.size("n_layer", 12),
        final_norm=norm,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        learned_positions=True,
        dtype=config.dtype,
    )


FAMILY = Family(
    read_spec,
    prefix="transformer.",
    sources={
        "embedding": Source("wte"),
        "positions": Source("wpe"),
        "attention_norm": Source("h.{layer}.ln_1"),
        **dict.fromkeys(QKV, Source("h.{layer}.attn.c_attn", transposed=True, fused=QKV)),
        "attention_out": Source("h.{layer}.attn.c_proj", transposed=True),
        "mlp_norm": Source("h.{layer}.ln_2"),
        "up": Source("h.{layer}.mlp.c_fc", transposed=True),
        "down": Source("h.{layer}.mlp.c_proj", transposed=True),
        "final_norm": Source("ln_f"),
        "head": Source("lm_head"),
    },
)
