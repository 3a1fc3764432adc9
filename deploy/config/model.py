"""The model that the settings name: where its files are, and whether they suit the other settings."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep.cluster.ingress.inputs.defaults import end_tokens, read_defaults
from lockstep.cluster.ingress.model_config import LoraConfig, PoolerConfig
from lockstep.deploy.config.adapters import find_adapters
from lockstep.deploy.config.chat_template import read_chat_template
from lockstep.deploy.config.drafter import find_drafter
from lockstep.deploy.config.images import with_images
from lockstep.deploy.config.own_code import refuse_own_code
from lockstep.deploy.config.pooler import POOLER_KEYS, configure_pooler, find_pooling
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.config.sources import find_sources
from lockstep.deploy.errors import SettingsError
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.hub import fetch_description, identify_weights
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.planning.precision import check_cache_dtype
from lockstep.workers.protocol.config import Drafter, ModelSource
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.model import ModelSpec

logger = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Model:
    """A model whose files have been found and checked."""

    source: ModelSource
    tokenizer: ModelSource
    spec: ModelSpec
    quantization: str | None
    """The mode to pack it in as it loads, if any."""
    max_model_len: int
    chat_template: str | None
    generation_config: str
    """`auto`, `vllm` or an absolute folder: a private Ray has another home, and actors other working folders."""
    drafter: Drafter | None
    lora: LoraConfig | None
    pooler: PoolerConfig | None

    @property
    def least_batched_tokens(self) -> int:
        """A step must have room for a whole text, if the model cannot take one in pieces."""
        return self.max_model_len if self.pooler and self.pooler.is_whole else 1

    @property
    def resolved(self) -> dict[str, Any]:
        """What the model decides for the server's parts, by the names of their fields."""
        return {
            "model": self.source,
            "tokenizer": self.tokenizer,
            "drafter": self.drafter,
            "quantization": self.quantization,
            "max_model_len": self.max_model_len,
            "chat_template": self.chat_template,
            "generation_config": self.generation_config,
            "tower_is_loaded": self.source.vision,
            "lora": self.lora,
            "enable_lora": self.lora is not None,
            **({"max_lora_rank": self.lora.max_rank} if self.lora else {}),
            "pooler": self.pooler,
            "pools": self.pooler is not None,
        }


def find_model(settings: Settings) -> Model:
    """Fetch and check all but the weights."""
    template = None if settings.chat_template is None else read_chat_template(settings.chat_template)
    _check_template_variables(settings.default_chat_template_kwargs)
    source, tokenizer, adapter = find_sources(settings)
    folder = fetch_description(source)
    refuse_own_code(settings, folder, fetch_description(tokenizer))
    if settings.hf_overrides:
        source = replace(source, overrides=json.dumps(settings.hf_overrides, sort_keys=True))
    spec = _read_overridden_spec(folder, settings.hf_overrides)
    pooler = None
    if pooling := find_pooling(settings, folder, fetch_description(tokenizer)):
        source, spec = replace(source, pooling=pooling), spec.with_pooling(pooling)
        pooler = configure_pooler(settings, pooling, spec, folder)
    else:
        source, spec = with_images(settings, source, spec, folder)
    if settings.enable_expert_parallel and spec.experts:
        source, spec = replace(source, expert_parallel=True), spec.with_expert_parallel()
    elif settings.enable_expert_parallel:
        logger.warning("ignoring --enable-expert-parallel (this %s model has no experts)", spec.family)
    quantization = own_mode(spec, settings.quantization)
    check_cache_dtype(spec, settings.kv_cache_dtype)
    max_model_len = _max_model_len(settings, spec, pooler)
    generation_config = _checked_generation_config(settings, folder)
    drafter = find_drafter(settings, source, spec)
    lora = find_adapters(settings, source, spec, adapter)
    return Model(
        source, tokenizer, spec, quantization, max_model_len, template, generation_config, drafter, lora, pooler
    )


def weights_id(settings: Settings, model: Model) -> str:
    return "dummy" if settings.load_format == "dummy" else identify_weights(model.source, settings.load_format)


def _check_template_variables(variables: dict[str, Any]) -> None:
    if variables:
        from lockstep.cluster.ingress.inputs.chat_template import RESERVED_VARIABLES  # It imports Jinja.

        if reserved := ", ".join(sorted(RESERVED_VARIABLES.intersection(variables))):
            raise SettingsError(f"--default-chat-template-kwargs cannot set {reserved}, which each request decides")


def _read_overridden_spec(folder: Path, overrides: dict[str, Any]) -> ModelSpec:
    """Name the keys that change nothing, as a misspelt one would otherwise pass unseen."""
    try:
        spec = read_spec(folder, overrides)
    except ModelError as error:
        raise ModelError(f"with --hf-overrides, {error}" if overrides else str(error)) from error
    idle = []
    for key in sorted(overrides.keys() - {"eos_token_id"} - POOLER_KEYS):
        with suppress(ModelError):
            others = read_spec(folder, {name: value for name, value in overrides.items() if name != key})
            idle += [key] if others == spec else []
    if idle:
        logger.warning("in --hf-overrides, these change nothing in this %s model: %s", spec.family, ", ".join(idle))
    return spec


def _max_model_len(settings: Settings, spec: ModelSpec, pooler: PoolerConfig | None) -> int:
    step = settings.max_num_batched_tokens if pooler and pooler.is_whole else None
    limits = [spec.max_positions, step, pooler.pooling.max_seq_length if pooler else None]
    length = settings.max_model_len or min(filter(None, limits))
    if step is not None and length > step:
        raise SettingsError(
            f"--max-num-batched-tokens is {step}, but this model reads each text in one step, "
            f"and --max-model-len is {length}: raise the first, or lower the second"
        )
    if length > spec.max_positions:
        raise SettingsError(
            f"--max-model-len is {length}, but the model has {spec.max_positions} positions: "
            "lower it, or pass the --hf-overrides that the model's card gives for a longer context"
        )
    return min([length, *filter(None, spec.windows)]) if settings.disable_sliding_window else length


def _checked_generation_config(settings: Settings, model_folder: Path) -> str:
    value = settings.generation_config
    resolved = value if value in ("auto", "vllm") else str(Path(value).expanduser().absolute())
    try:
        read_defaults(model_folder, resolved, settings.override_generation_config)
        end_tokens(settings.hf_overrides, "--hf-overrides")
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return resolved
