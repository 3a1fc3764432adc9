"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.ingress.config import IngressConfig
from cluster.ingress.errors import ApiError
from cluster.ingress.options import SamplingOptions

_FILE = "generation_config.json"


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]
    """Checked values for some fields of `SamplingOptions`."""
    end_tokens: frozenset[int]


def load_defaults(config: IngressConfig, tokenizer_eos: int | None) -> Defaults:
    checkpoint = _read(config.model_folder / _FILE)
    if config.generation_config == "auto":
        chosen = checkpoint
    elif config.generation_config == "vllm":
        chosen = {}
    elif (path := Path(config.generation_config) / _FILE).is_file():
        chosen = _read(path)
    else:
        raise ValueError(f"{path} does not exist. --generation-config takes auto, vllm or that file's folder.")

    try:
        sampling = SamplingOptions.check(chosen).model_dump(exclude_none=True)
    except ApiError as error:
        raise ValueError(f"In {_FILE}, {error.message} Pass --generation-config vllm to ignore it.") from None

    ends = _end_tokens(checkpoint) or _end_tokens(_read(config.model_folder / "config.json"))
    candidates = [*ends, *_end_tokens(chosen), tokenizer_eos]
    return Defaults(sampling, frozenset(t for t in candidates if t is not None and 0 <= t < config.vocab_size))


def _read(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
    return settings


def _end_tokens(settings: dict[str, Any]) -> list[int]:
    tokens = settings.get("eos_token_id")
    return [tokens] if isinstance(tokens, int) else tokens or []
