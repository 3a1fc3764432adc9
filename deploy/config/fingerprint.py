"""What a server's replies depend on. Batch outputs store this, so no value may ever be worked out differently."""

import hashlib
import json
from pathlib import Path

from lockstep.cluster.ingress.model_config import PoolerConfig
from lockstep.deploy.config.model import Model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.config.stages import read_partition
from lockstep.workers.loading.hub import fetch_description

REPLY_SETTINGS = frozenset(
    {"dtype", "kv_cache_dtype", "deterministic", "seed", "runner_cls"}
    | {"enable_auto_tool_choice", "tool_call_parser", "reasoning_parser"}
    | {"default_chat_template_kwargs", "override_generation_config", "hf_overrides", "return_tokens_as_token_ids"}
    | {"mm_processor_kwargs", "language_model_only", "limit_mm_per_prompt"}
)
"""The fingerprint has their values. It has other settings, such as --chat-template, by what they resolve to."""
ROUNDING_SETTINGS = frozenset(
    {"device", "backend", "collective", "tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"}
)
"""They change the order of sums, which counts only under --deterministic."""

_TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model", "tiktoken.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.*", "additional_chat_templates/*"),
)
_POOLING_FILES = ("modules.json", "sentence_bert_config.json", "[0-9]_*/config.json", "vocab.txt")
_GENERATION_FILE = "generation_config.json"


def take_fingerprint(settings: Settings, model: Model, weights: str) -> dict[str, str]:
    """`weights` is what `weights_id` says. Any client can read the result."""
    folder, tokenizer_folder = fetch_description(model.source), fetch_description(model.tokenizer)
    tokenizer_files = sorted(path for pattern in _TOKENIZER_FILES for path in tokenizer_folder.glob(pattern))
    partition = read_partition(settings, model.spec) if settings.deterministic else None
    found = {
        "weights": f"dummy-{_digest(_read(folder / 'config.json'))}" if weights == "dummy" else weights,
        "tokenizer": _digest(*map(_read, tokenizer_files)),
        "chat_template": model.chat_template and _digest(model.chat_template.encode("utf-8", "surrogatepass")),
        "generation_config": _digest_generation_config(folder, model.generation_config),
        "quantization": model.quantization,
        "max_model_len": str(model.max_model_len),
        "adapter": model.lora and model.lora.own and model.lora.own.digest,
        "pooler_config": model.pooler and _describe_pooler(model.pooler, folder),
        "layer_partition": ",".join(map(str, partition or [])),
    }
    return {name: value for name, value in found.items() if value} | _other_settings(settings)


def _describe_pooler(pooler: PoolerConfig, folder: Path) -> str:
    pooling = pooler.pooling
    words = [pooling.task, pooling.method, pooler.use_activation and pooler.activation, pooler.dimensions]
    files = sorted(path for pattern in _POOLING_FILES for path in folder.glob(pattern))
    return " ".join(map(str, filter(None, [*words, _digest(*map(_read, files))])))


def _other_settings(settings: Settings) -> dict[str, str]:
    """Leave out defaults, so that rows from before a setting existed match a run that does not use it."""
    names = REPLY_SETTINGS | ROUNDING_SETTINGS if settings.deterministic else REPLY_SETTINGS
    values = settings.model_dump(mode="json", include=set(names), exclude_defaults=True)
    return {name: _show(value) for name, value in values.items()}


def _show(value: object) -> str:
    """An object is shown as a digest, since a template's variables may hold text that clients are not to read."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return _digest(text.encode()) if isinstance(value, dict) else text


def _digest_generation_config(model_folder: Path, choice: str) -> str:
    """The model's own file gives the end tokens, whichever gives the sampling defaults."""
    own = _read(model_folder / _GENERATION_FILE)
    if choice == "vllm":
        return _digest(own, b"")
    return _digest(own, own if choice == "auto" else _read(Path(choice) / _GENERATION_FILE))


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:12]
