"""The fields that completions and chat share, and those that neither supports."""

import reprlib
from typing import Any, Self

from pydantic import Field

from cluster.ingress.errors import ApiError
from cluster.ingress.options import Checked, Options

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "prediction": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "structured_outputs": ({},),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}
"""Fields that it would be wrong to ignore, each with the values beside null that ask for nothing."""


class StreamOptions(Checked):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SharedFields(Options):
    model: str | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def check(cls, data: dict[str, Any]) -> Self:
        for name, neutral in UNSUPPORTED.items():
            if (value := data.get(name)) is not None and value not in neutral:
                message = f"`{name}` is not supported, so it cannot be {reprlib.repr(value)}. Leave it out."
                raise ApiError(message, param=name, code="unsupported_parameter")
        return super().check(data)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
