"""Granite's dense models: Llama with four multipliers."""

from dataclasses import replace

from lockstep.workers.specs.config import Config
from lockstep.workers.specs.families import llama
from lockstep.workers.specs.model import ModelSpec


def read_spec(config: Config) -> ModelSpec:
    spec = llama.read_spec(config)
    attention = replace(spec.attention[0], score_scale=config.number("attention_multiplier", 1))
    return replace(
        spec.with_layers(mixer=attention, output_scale=config.number("residual_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


FAMILY = llama.FAMILY.variant(read_spec)
