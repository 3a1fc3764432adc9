"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

import json
import os
import reprlib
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
    found = read_defaults(config.model_folder, config.generation_config)
    candidates = [*found.end_tokens, tokenizer_eos]
    return Defaults(found.sampling, frozenset(t for t in candidates if t is not None and 0 <= t < config.vocab_size))


def read_defaults(model_folder: Path, generation_config: str) -> Defaults:
    """Return what the files say, or raise a `ValueError` that names the one at fault."""
    path = model_folder / _FILE
    ends = _end_tokens(path) or _end_tokens(model_folder / "config.json")
    if generation_config == "vllm":
        return Defaults({}, ends)
    if generation_config != "auto":
        path = Path(generation_config) / _FILE
        if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a folder that cannot be entered)
            raise ValueError(f"{path} does not exist. --generation-config takes auto, vllm or that file's folder.")
        ends |= _end_tokens(path)
    try:
        return Defaults(SamplingOptions.check(_read(path)).model_dump(exclude_none=True), ends)
    except ApiError as error:
        raise ValueError(f"In {path}, {error.message} Pass --generation-config vllm to ignore it.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, not {reprlib.repr(settings)}")
    return settings


def _end_tokens(path: Path) -> frozenset[int]:
    given = _read(path).get("eos_token_id")
    tokens = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int or (type(token) is float and token.is_integer()) for token in tokens):
        raise ValueError(f"In {path}, `eos_token_id` is {reprlib.repr(given)}. It must be a number or a list of them.")
    return frozenset(map(int, tokens))
