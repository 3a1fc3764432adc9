"""The supported families, by the `model_type` of their configs."""

from dataclasses import replace
from pathlib import Path

from lockstep.workers.specs.config import Config, read_json
from lockstep.workers.specs.families import gemma, gpt2, gpt_neox, granite, llama, mistral, olmo2, opt, phi3, qwen
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.quantization_config import read_declared

FAMILIES = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3_MULTIMODAL,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "granite": granite.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "olmo2": olmo2.FAMILY,
    "opt": opt.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
}


def read_spec(folder: Path) -> ModelSpec:
    """Describe the model in `folder` without reading its weights, or raise `ModelError`."""
    config = Config(read_json(folder / "config.json"))
    family = config.choice("model_type", FAMILIES)
    config.require("is_causal", True)
    config.require("per_layer_config", {})
    return replace(family.read_spec(config), quantization=read_declared(config, folder))
