"""Phi-3, 3.5 and 4: Llama with fused matrices, a sliding window, and RoPE that may be long or partial."""

from lockstep.workers.layers.attention import QKV
from lockstep.workers.specs.config import Config
from lockstep.workers.specs.families import llama
from lockstep.workers.specs.family import Source
from lockstep.workers.specs.layer_types import with_windows
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.rope import rope_settings

_GATE_UP = ("gate", "up")


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = rope_settings(config).values
    if rope.get("rope_type") in ("su", "yarn"):  # Early Phi-3 checkpoints mean longrope by both.
        config = config.with_values(rope_scaling=rope | {"rope_type": "longrope"})
    return with_windows(llama.read_model(config, llama.read_attention(config, partial_rope=True)), config)


FAMILY = llama.FAMILY.variant(
    read_spec,
    **dict.fromkeys(QKV, Source("layers.{layer}.self_attn.qkv_proj", fused=QKV)),
    **dict.fromkeys(_GATE_UP, Source("layers.{layer}.mlp.gate_up_proj", fused=_GATE_UP)),
)
