"""Sampling and scoring one row at a time, as `workers.protocol.sampling` defines them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.batch import NON_FINITE, SAMPLE, LogitRows, Masks, Samples
from lockstep.workers.protocol.sampling import token_noise


def sample_rows(
    logits: Tensor, rows: LogitRows, params: NDArray[np.void], tokens: NDArray[np.int32], masks: Masks | None = None
) -> Samples:
    """Sample from [rows, vocabulary], given each slot's `params` and `tokens`. Samples are written to `tokens`."""
    samples = np.zeros(len(rows), SAMPLE)
    for row, row_logits, sample in zip(rows, logits.float().cpu(), samples, strict=True):
        slot, position = row["slot"], row["position"]
        finite = bool(row_logits.isfinite().all())
        if not row["scored"]:
            history = torch.tensor(tokens[slot, :position], dtype=torch.int64)
            adjusted = _adjust(row_logits.clone(), params[slot], history)
            if masks is not None and row["masked"]:
                allowed = np.unpackbits(masks[row["masked"] - 1].view(np.uint8), count=len(adjusted), bitorder="little")
                adjusted[torch.from_numpy(allowed == 0)] = -torch.inf
            tokens[slot, position] = _sample(adjusted, params[slot], row["key"]) if finite else 0
        sample["token"] = tokens[slot, position] if finite else NON_FINITE
        if finite and (count := row["logprobs"]) >= 0:
            logprobs = row_logits.log_softmax(0).nan_to_num()
            best = row_logits.argsort(descending=True, stable=True)[:count]
            sample["logprob"] = logprobs[sample["token"]]
            sample["top_ids"][:count], sample["top_logprobs"][:count] = best, logprobs[best]
    return samples


def _sample(logits: Tensor, params: np.void, key: NDArray[np.uint32]) -> int:
    if params["temperature"] == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / params["temperature"]).exp()
    weights[weights < params["min_p"]] = 0
    if 0 < params["top_k"] < len(weights):
        weights[weights < weights.topk(params["top_k"]).values[-1]] = 0
    if params["top_p"] < 1:
        ordered = weights.sort(descending=True).values
        needed = int((ordered.cumsum(0) < params["top_p"] * ordered.sum()).sum())
        weights[weights < ordered[min(needed, len(ordered) - 1)]] = 0
    waits = -np.log1p(-(token_noise(key[None], len(weights))[0] + 0.5) / 2**32)
    return int((weights / torch.from_numpy(waits)).argmax())


def _adjust(logits: Tensor, params: np.void, history: Tensor) -> Tensor:
    biased = slice(params["bias_count"])
    logits[torch.tensor(params["bias_ids"][biased])] += torch.tensor(params["bias_values"][biased])
    seen, penalty = history.unique(), float(params["repetition_penalty"])
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = history[params["prompt_len"] :].bincount(minlength=len(logits))
    logits -= counts * float(params["frequency_penalty"]) + (counts > 0) * float(params["presence_penalty"])
    return logits.nan_to_num()
