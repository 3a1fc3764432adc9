"""Random requests. A completion's prompt is token ids, so its length is exact without a tokenizer."""

import json
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

_TOKEN_IDS = range(1000, 30_000)
"""Ordinary tokens in the vocabularies of all common models."""
_WORDS = "time year day way man world life hand part child eye place work week case point home water room night".split()  # noqa: SIM905
"""A chat needs text. Each of these is one token in common vocabularies."""


class Request(NamedTuple):
    body: bytes
    output_tokens: int


@dataclass(frozen=True)
class Workload:
    """Its fields have the names of the flags."""

    model: str
    is_chat: bool
    random_input_len: int
    random_output_len: int
    random_prefix_len: int = 0
    random_range_ratio: float = 0.0
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None

    def draw(self, count: int, chance: random.Random) -> list[Request]:
        """Each call has a prefix of its own, so no run finds an earlier one's in a cache."""
        choices: Any = _WORDS if self.is_chat else _TOKEN_IDS
        prefix = chance.choices(choices, k=self.random_prefix_len)

        def vary(length: int) -> int:
            return max(1, round(length * (1 + self.random_range_ratio * chance.uniform(-1, 1))))

        prompts = (prefix + chance.choices(choices, k=vary(self.random_input_len)) for _ in range(count))
        return [self._request(prompt, vary(self.random_output_len)) for prompt in prompts]

    def _request(self, prompt: list[Any], output_tokens: int) -> Request:
        body = {
            "model": self.model,
            **({"messages": [{"role": "user", "content": " ".join(prompt)}]} if self.is_chat else {"prompt": prompt}),
            "max_tokens": output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        given = {name: value for name, value in body.items() if value is not None}
        return Request(json.dumps(given).encode(), output_tokens)
