"""The case for sampling: every parameter, masks, scoring, and logits that are not finite, on the real vocabulary."""

import numpy as np

from lockstep.workers.backends.harness import Harness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import LOGIT_ROW
from lockstep.workers.kernel_check.random_weights import noise
from lockstep.workers.protocol.sampling import SamplingParams, position_keys, sequence_key
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.weights import Array

_PROMPT_LEN, _HISTORY = 5, 16
_ALTERNATIVES = 3
_RECIPES = [
    SamplingParams(temperature=0),
    SamplingParams(seed=1),
    SamplingParams(temperature=2.0, top_k=40, seed=2),
    SamplingParams(temperature=3.0, top_p=0.4, seed=3),
    SamplingParams(temperature=3.0, min_p=0.2, seed=4),
    SamplingParams(temperature=0, repetition_penalty=1.8),
    SamplingParams(temperature=0, frequency_penalty=1.5, presence_penalty=-0.5),
    SamplingParams(temperature=0.5, logit_bias={0: 14.0, 1: -100.0}, seed=5),
]


def sample(harness: Harness, context: RankContext) -> list[Array]:
    count, vocab_size, random = len(_RECIPES), context.spec.vocab_size, np.random.default_rng(0)
    rows = np.zeros(count, LOGIT_ROW)
    rows["row"], rows["slot"], rows["position"] = np.arange(count), np.arange(count)[::-1], _HISTORY
    rows["logprobs"] = _ALTERNATIVES
    rows["key"] = position_keys(np.array([sequence_key(recipe) for recipe in _RECIPES]), rows["position"])
    allowed = (random.random(vocab_size) < 0.3) | (np.arange(vocab_size) == vocab_size - 1)
    mask = np.packbits(np.pad(allowed, (0, -vocab_size % 32)), bitorder="little").view(np.uint32)
    results = []
    for masked in (False, True):
        logits = noise(masked, count, vocab_size, deviation=3)
        for row, recipe, row_logits in zip(rows, _RECIPES, logits, strict=True):
            # After a history of the likeliest tokens, with repeats, the penalties decide the outcome.
            history = random.choice(row_logits.argsort()[-6:], _HISTORY + 1).astype(np.int32)
            harness.admit(Admission(int(row["slot"]), history, _PROMPT_LEN, recipe, None))
        if masked:
            rows["masked"], rows["scored"][1], logits[4, -1] = 1, True, np.nan
        samples = harness.sample(logits, rows, mask[None] if masked else None)
        finite = np.isfinite(logits).all(1)
        results += [samples["token"], harness.tokens[rows["slot"][finite], _HISTORY], samples["logprob"][finite]]
        results += [samples[field][finite, :_ALTERNATIVES] for field in ("top_ids", "top_logprobs")]
    return results
