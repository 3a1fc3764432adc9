"""What a checkpoint says about generating: its end tokens, and defaults for what a request leaves out."""

import json
import logging
import os
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.inputs.generation_config import GenerationConfig
from lockstep.cluster.ingress.options import Options, SamplingOptions
from lockstep.workers.protocol.sampling import MAX_LOGIT_BIASES

logger = logging.getLogger("lockstep.ingress")

_FILE = "generation_config.json"
_IGNORE_IT = "Pass --generation-config vllm to ignore it."


@dataclass(frozen=True)
class Defaults:
    """None of these is a limit: a request's own values win."""

    end_tokens: frozenset[int]
    file: GenerationConfig = field(default_factory=lambda: GenerationConfig.check({}))
    logit_bias: dict[int, float] = field(default_factory=dict)
    not_applied: Sequence[str] = ()

    @property
    def sampling(self) -> dict[str, Any]:
        return _sampling_fields(self.file)

    def sampling_for(self, options: Options) -> dict[str, Any]:
        """Return values for some fields of `SamplingOptions`.

        A cut-off means nothing to greedy decoding, so a request that sets one asks to sample. Many clients always
        send a neutral one, such as `top_p: 1`, which asks for nothing.
        """
        has_cutoff = (options.top_p or 1) < 1 or (options.top_k or 0) > 0 or (options.min_p or 0) > 0
        greedy = {"temperature": 0.0} if self.file.do_sample is False and not has_cutoff else {}
        return self.sampling | greedy | _sampling_fields(options)

    def max_tokens_for(self, options: Options) -> int | None:
        return self.file.max_new_tokens and max(self.file.max_new_tokens, options.min_tokens)

    def min_tokens_after(self, prompt_len: int) -> int:
        least = self.file.min_new_tokens
        return max(self.file.min_length - prompt_len, 0) if least is None else least


def _sampling_fields(options: SamplingOptions) -> dict[str, Any]:
    return options.model_dump(include=set(SamplingOptions.model_fields), exclude_none=True)


def load_defaults(config: IngressConfig, tokenizer_eos: int | None) -> Defaults:
    """Return the defaults, less any token that the model lacks."""
    found = read_defaults(config.model_folder, config.generation_config)
    if found.not_applied:
        message = "%s sets what Lockstep cannot apply, so replies can differ from transformers': %s"
        logger.warning(message, _FILE, ", ".join(found.not_applied))
    ends = frozenset(t for t in [*found.end_tokens, tokenizer_eos] if t is not None and 0 <= t < config.vocab_size)
    biases = {token: bias for token, bias in found.logit_bias.items() if 0 <= token < config.vocab_size}
    return replace(found, end_tokens=ends, logit_bias=biases)


def read_defaults(model_folder: Path, generation_config: str) -> Defaults:
    """Return what the files say, or raise a `ValueError` that names the one at fault."""
    path = model_folder / _FILE
    ends = _end_tokens(path) or _end_tokens(model_folder / "config.json")
    if generation_config == "vllm":
        return Defaults(ends)
    if generation_config != "auto":
        path = Path(generation_config) / _FILE
        if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a folder that cannot be entered)
            raise ValueError(f"{path} does not exist. --generation-config takes auto, vllm or that file's folder.")
        ends |= _end_tokens(path)
    written = _read(path)
    try:
        file = GenerationConfig.check(written)
    except ApiError as error:
        raise ValueError(f"In {path}, {error.message} {_IGNORE_IT}") from None
    if len(biases := file.logit_bias(ends)) > MAX_LOGIT_BIASES:
        problem = f"{len(biases)} tokens are suppressed or biased, and the limit is {MAX_LOGIT_BIASES}."
        raise ValueError(f"In {path}, {problem} {_IGNORE_IT}")
    return Defaults(ends, file, biases, file.not_applied(written))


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
