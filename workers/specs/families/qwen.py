"""Qwen2 and 2.5: Llama with biased queries, keys and values. Qwen3 norms each head instead, and may have experts."""

from dataclasses import replace

from lockstep.workers.specs.config import Config
from lockstep.workers.specs.families import llama
from lockstep.workers.specs.family import Source
from lockstep.workers.specs.layer_types import read_mixture, with_windows
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import QKV


def _read_layout(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    return with_windows(llama.read_layout(config), config, lambda layer: layer >= config.count("max_window_layers", 28))


def read_qwen2(config: Config) -> ModelSpec:
    return replace(_read_layout(config), biased=frozenset(QKV))


def read_qwen3(config: Config) -> ModelSpec:
    spec = _read_layout(config.with_defaults(head_dim=128))
    return replace(spec, biased=llama.attention_biases(config), head_norms=True)


def read_qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4, head_dim=None, num_experts=128, num_experts_per_tok=8)
    spec = read_qwen3(config.with_values(max_window_layers=0))  # Here a window is every layer's, whatever that says.
    dense = {item.count("mlp_only_layers", 0) for item in config.each("mlp_only_layers")}
    step = config.size("decoder_sparse_step", 1)
    layers = (layer for layer in range(step - 1, spec.num_layers, step) if layer not in dense)
    mlp_size, renormalized = config.size("moe_intermediate_size", 768), config.flag("norm_topk_prob", False)
    return replace(spec, mixture=read_mixture(config, mlp_size, layers, renormalized=renormalized))


QWEN2 = llama.FAMILY.variant(read_qwen2)
QWEN3 = llama.FAMILY.variant(read_qwen3)
QWEN3_MOE = llama.FAMILY.variant(
    read_qwen3_moe,
    router=Source("layers.{layer}.mlp.gate"),
    expert_gate=Source("layers.{layer}.mlp.experts.{expert}.gate_proj"),
    expert_up=Source("layers.{layer}.mlp.experts.{expert}.up_proj"),
    expert_down=Source("layers.{layer}.mlp.experts.{expert}.down_proj"),
)
