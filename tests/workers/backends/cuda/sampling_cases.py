"""The sampling kernels against the reference's sampler."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.sampling.fields import Rows
from lockstep.workers.backends.cuda.kernels.sampling.sampler import Needs, sample
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits
from lockstep.workers.backends.host_slots import SLOT_PARAMS, write_params
from lockstep.workers.batch import LOGIT_ROW, NON_FINITE, SAMPLE, Masks
from lockstep.workers.ops.sampling import sample_rows
from lockstep.workers.protocol.sampling import SamplingParams, position_keys, sequence_key
from lockstep.workers.protocol.steps import Admission

_HISTORY, _PROMPT_LEN = 40, 15

RECIPES = [
    SamplingParams(temperature=0, logprobs=5),
    SamplingParams(logprobs=0),
    SamplingParams(temperature=2.0, top_k=40),
    SamplingParams(temperature=3.0, top_p=0.4, logprobs=2),
    SamplingParams(temperature=3.0, min_p=0.2),
    SamplingParams(temperature=1.5, top_k=12, top_p=0.7, min_p=0.01),
    SamplingParams(top_p=1e-12),
    SamplingParams(temperature=0, repetition_penalty=1.8),
    SamplingParams(temperature=0.7, frequency_penalty=1.5, presence_penalty=-0.5, logprobs=1),
    SamplingParams(temperature=0.5, logit_bias={3: 14.0, 200: 13.5, 7: -100.0}),
]


def compare_samples(device: torch.device, dtype: torch.dtype) -> float:
    """Try every recipe on two ranks' slices of several chunks each, and on logits that are not finite.

    Every third row has a mask.
    """
    vocab_size, seeds = (128_256, 20) if device.type == "cuda" else (4300, 1)
    recipes = [replace(recipe, seed=seed) for seed in range(seeds) for recipe in RECIPES] + RECIPES[:2]
    logits = 3 * torch.randn((len(recipes), vocab_size), generator=torch.Generator().manual_seed(0))
    logits[-2, 5], logits[-1, -1] = torch.nan, torch.inf
    allowed = np.random.default_rng(0).random(logits.shape) < 0.3
    allowed[np.arange(len(allowed)) % 3 != 0] = True
    return compare_samples_of(
        logits.to(device, dtype), recipes, allowed=allowed, widths=[vocab_size // 2 + 7, vocab_size // 2 - 7]
    )


def pack_masks(allowed: NDArray[np.bool_]) -> Masks:
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint32)


def compare_samples_of(
    logits: Tensor,
    recipes: list[SamplingParams],
    scored: bool = False,
    allowed: NDArray[np.bool_] | None = None,
    widths: list[int] | None = None,
) -> float:
    """Raise unless the tokens are the reference's. Returns the largest difference in a logprob."""
    count, random = len(logits), np.random.default_rng(0)
    # A history of likely tokens, with repeats, is one on which the penalties decide the outcome.
    likeliest = logits.float().nan_to_num().topk(min(12, logits.shape[1])).indices.cpu().numpy()
    chosen = random.integers(likeliest.shape[1], size=(count, _HISTORY + 1))
    ids = np.take_along_axis(likeliest, chosen, 1).astype(np.int32)[::-1].copy()
    rows, params = np.zeros(count, LOGIT_ROW), np.zeros(count, SLOT_PARAMS)
    rows["slot"], rows["position"], rows["scored"] = np.arange(count)[::-1], _HISTORY, scored
    rows["logprobs"] = [-1 if recipe.logprobs is None else recipe.logprobs for recipe in recipes]
    rows["key"] = position_keys(np.array([sequence_key(recipe) for recipe in recipes]), rows["position"])
    for slot, recipe in zip(rows["slot"], recipes, strict=True):
        write_params(params[slot], Admission(slot, ids[slot], _PROMPT_LEN, recipe, None))

    allowed = np.ones(logits.shape, bool) if allowed is None else allowed
    masks = pack_masks(allowed[::-1])
    rows["masked"] = np.where(allowed.all(1), 0, np.arange(count, 0, -1))

    device_rows, device_params, device_ids, samples, device_masks = (
        torch.tensor(array.view(np.int32).reshape(count, -1), device=logits.device)
        for array in (rows, params, ids, np.zeros(count, SAMPLE), masks)
    )
    sliced, needs = Logits.split(logits, widths or [logits.shape[1]]), Needs.of(rows, params, logits.shape[1])
    sample(sliced, Rows(device_rows, device_params, device_ids, device_masks), needs, samples)
    found, expected = samples.cpu().numpy().reshape(-1).view(SAMPLE), sample_rows(logits, rows, params, ids, masks)

    np.testing.assert_array_equal(found["token"], expected["token"])
    np.testing.assert_array_equal(found["token"] == NON_FINITE, ~logits.isfinite().all(1).cpu().numpy())
    np.testing.assert_array_equal(device_ids.cpu().numpy(), ids)
    np.testing.assert_array_equal(found["top_ids"], expected["top_ids"])
    difference = max(float(np.abs(found[name] - expected[name]).max()) for name in ("logprob", "top_logprobs"))
    assert difference < 1e-4, f"a logprob is {difference:g} from the reference's"
    return difference
