"""GPT-2: biases everywhere, learned positions, and matrices stored transposed."""

from lockstep.workers.specs.config import Config
from lockstep.workers.specs.family import Family, Source
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import NORMS, QKV

_BIASED = frozenset({*QKV, "attention_out", "up", "down", *NORMS})


def read_spec(config: Config) -> ModelSpec:
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config = config.with_defaults(n_embd=768, n_head=12)
    hidden_size, heads = config.size("n_embd"), config.size("n_head")
    return ModelSpec(
        family="gpt2",
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=hidden_size,
        num_layers=config.size("n_layer", 12),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=config.head_size("n_embd", "n_head"),
        mlp_size=config.size("n_inner", 4 * hidden_size),
        max_positions=config.size("n_positions", 1024),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        gated_mlp=False,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        biased=_BIASED,
        rope_frequencies=None,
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
