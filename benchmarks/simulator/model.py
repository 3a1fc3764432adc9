"""A toy model in which every token depends on every KV entry before it, and the requests that break it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cluster.engine.request import FinishReason, Request
from workers.sampling import Logprobs

VOCAB_SIZE = 64
NAN = -1
"""A KV entry that spoils all that read it. Python's `hash` never gives -1."""

PoisonKind = Literal["raises", "kills", "hangs", "breaks_device", "exhausts_memory", "non_finite"]


@dataclass(frozen=True)
class Poison:
    """What happens each time that one request's token at `position` is computed."""

    kind: PoisonKind
    position: int
    rank: int | None = None
    """The only rank that it breaks, or None for all."""


def attend(context: Sequence[int], token: int) -> int:
    """Return the KV entry of `token`, which also stands for the logits after it."""
    return NAN if NAN in context else hash((token, *context))


def sample(entry: int, seed: int, position: int) -> int:
    return hash((entry, seed, position)) % VOCAB_SIZE


def logprobs_of(entry: int, token: int) -> Logprobs:
    return Logprobs(-(hash((entry, token)) % 2**20) / 1024, [], [])


@dataclass(frozen=True)
class Answer:
    """All that is reported for a request, from its `first_position` on."""

    tokens: list[int]
    logprobs: list[Logprobs]
    finish_reason: FinishReason


def fault_free(request: Request) -> Answer:
    """Answer a request with no engine, blocks or batches."""
    tokens, context, logprobs = list(request.tokens), list[int](), []
    reason: FinishReason = "length"
    for position in range(1, request.prompt_len + request.max_tokens):
        context.append(attend(context, tokens[position - 1]))
        sampled = position == len(tokens)
        if sampled:
            tokens.append(sample(context[-1], request.sampling.seed, position))
        if position >= request.first_position and request.sampling.logprobs is not None:
            logprobs.append(logprobs_of(context[-1], tokens[position]))
        if sampled and tokens[-1] in request.stop_token_ids:
            reason = "stop"
            break
    return Answer(tokens[request.first_position :], logprobs, reason)
