"""What sampling means, for every back end: its parameters, its noise and its results.

A token is a pure function of the logits, the tokens so far, and noise keyed by seed, choice, position
and token id. There is no generator state, so computing a token again gives the same token.

The order is: logit bias, repetition penalty, frequency and presence penalties, the mask, temperature, min-p,
top-k, top-p. Tokens that tie at a cut-off all stay. Each token that is left draws an exponential waiting
time from its noise, and the highest ratio of probability to waiting time wins; the lowest id wins a tie.
A token that the mask leaves out is never sampled, whatever its bias. Logprobs are those of the model's own logits,
before any of this.
"""

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.protocol.wire import message

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
GREEDY_BELOW = 1e-5
"""A temperature under this takes the likeliest token."""

TOKEN_MIX = (0x7FEB352D, 0x846CA68B)
"""The multipliers of `token_noise`, which each back end repeats in its own kernels."""

_STEP, _WORD = 0x9E3779B97F4A7C15, 2**64 - 1
_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_GOLDEN = np.uint64(_STEP)


@message
class SamplingParams:
    """How one sequence samples its tokens. The ingress has checked every value."""

    temperature: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """Applies to tokens of the prompt and the output; the next two count the output only."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    seed: int = 0
    """In [0, 2**64)."""
    choice: int = 0
    """Which of a request's `n` choices this is."""
    logprobs: int | None = None
    """How many alternatives to report beside each token's logprob; None reports nothing."""
    min_tokens: int = 0
    end_tokens: list[int] | None = None
    """These cannot be sampled until `min_tokens` tokens have been, unless a grammar allows nothing else."""


@message
class Logprobs:
    """One token's log-probability and the likeliest tokens at its position, best first. All finite."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


def until_rejected(samples: list[int], draft: list[int]) -> list[int]:
    """Return the samples that stand: each was drawn as if the draft tokens before it were right."""
    right = next((index for index, token in enumerate(draft) if samples[index] != token), len(draft))
    return samples[: right + 1]


def mix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble 64-bit integers, one to one (SplitMix64)."""
    values = values + _GOLDEN
    values = (values ^ (values >> np.uint64(30))) * np.uint64(_MULTIPLIERS[0])
    values = (values ^ (values >> np.uint64(27))) * np.uint64(_MULTIPLIERS[1])
    return values ^ (values >> np.uint64(31))


def sequence_key(params: SamplingParams) -> np.uint64:
    """Return the key of all of one sequence's noise."""
    key: np.uint64 = mix64(mix64(np.array([params.seed], np.uint64)) + np.uint64(params.choice))[0]
    return key


def position_keys(keys: NDArray[np.uint64], positions: NDArray[np.int32]) -> NDArray[np.uint32]:
    """Return [rows, 2]: the two words that key the noise of the token to be sampled at each position."""
    return mix64(keys + positions.astype(np.uint64) * _GOLDEN).view(np.uint32).reshape(-1, 2)


def position_key(key: int, position: int) -> int:
    """Return the two words of one row of `position_keys` as one."""
    word = (key + (position + 1) * _STEP) & _WORD
    word = (word ^ (word >> 30)) * _MULTIPLIERS[0] & _WORD
    word = (word ^ (word >> 27)) * _MULTIPLIERS[1] & _WORD
    return word ^ (word >> 31)


def token_noise(keys: NDArray[np.uint32], vocab_size: int) -> NDArray[np.uint32]:
    """Return [rows, vocab_size] random words. Word `w` waits for -log(1 - (w + 0.5) / 2**32)."""
    words = np.arange(vocab_size, dtype=np.uint32)[None, :]
    for key in keys.T:
        words = words ^ key[:, None]
        words = (words ^ (words >> 16)) * np.uint32(TOKEN_MIX[0])
        words = (words ^ (words >> 15)) * np.uint32(TOKEN_MIX[1])
        words = words ^ (words >> 16)
    return words
