"""The model that the settings name: where its files are, and whether they suit the other settings."""

from dataclasses import dataclass
from pathlib import Path

from lockstep.cluster.ingress.inputs.defaults import read_defaults
from lockstep.deploy.config.chat_template import read_chat_template
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.workers.loading.hub import fetch_description, identify_weights, pin, pin_tokenizer
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.planning.precision import check_cache_dtype
from lockstep.workers.protocol.config import ModelSource
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.model import ModelSpec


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


def find_model(settings: Settings) -> Model:
    """Fetch and check all but the weights."""
    template = None if settings.chat_template is None else read_chat_template(settings.chat_template)
    source = pin(settings.model, settings.revision, settings.download_dir)
    folder = fetch_description(source)
    spec = read_spec(folder)
    quantization = own_mode(spec, settings.quantization)
    check_cache_dtype(spec, settings.kv_cache_dtype)
    max_model_len = _max_model_len(settings, spec)
    generation_config = _checked_generation_config(settings.generation_config, folder)
    tokenizer = pin_tokenizer(settings.tokenizer, None, settings.download_dir) if settings.tokenizer else source
    return Model(source, tokenizer, spec, quantization, max_model_len, template, generation_config)


def weights_id(settings: Settings, model: Model) -> str:
    return "dummy" if settings.load_format == "dummy" else identify_weights(model.source, settings.load_format)


def _max_model_len(settings: Settings, spec: ModelSpec) -> int:
    length = settings.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise SettingsError(f"--max-model-len is {length}, but the model has {spec.max_positions} positions")
    return min([length, *filter(None, spec.windows)]) if settings.disable_sliding_window else length


def _checked_generation_config(value: str, model_folder: Path) -> str:
    resolved = value if value in ("auto", "vllm") else str(Path(value).expanduser().absolute())
    try:
        read_defaults(model_folder, resolved)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return resolved
