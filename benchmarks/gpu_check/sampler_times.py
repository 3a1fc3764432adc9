"""What top-p and top-k add to a greedy step, as a share of the least time that such a step can take on the card."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.gpu_check import card
from benchmarks.gpu_check.report import Check, Figures, Setting, held_to
from benchmarks.gpu_check.serving import least_step_s
from benchmarks.gpu_check.workloads import SCALES
from lockstep.workers.backends.cuda.kernels.sampling.fields import Rows
from lockstep.workers.backends.cuda.kernels.sampling.sampler import Needs, sample
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits
from lockstep.workers.backends.host_slots import SLOT_PARAMS, write_params
from lockstep.workers.batch import LOGIT_ROW, SAMPLE
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.specs.families import read_spec

_RECIPES = {"top-p": SamplingParams(top_p=0.9), "top-k": SamplingParams(top_k=40)}


def checks(setting: Setting) -> Iterator[Check]:
    for name, rows in product(_RECIPES, (1, SCALES[setting.device].load.sequences)):
        yield Check(f"sampling time, {name}, {rows} rows", partial(_time, setting, _RECIPES[name], rows))


def _time(setting: Setting, recipe: SamplingParams, rows: int) -> Figures:
    scale, device = SCALES[setting.device], setting.device
    (setting.folder / "config.json").write_text(json.dumps(scale.config))
    spec = read_spec(setting.folder)
    logits = 3 * torch.randn((rows, spec.vocab_size), dtype=torch.bfloat16 if device == "cuda" else None, device=device)
    greedy_s, sampled_s = (_seconds(logits, each, device) for each in (SamplingParams(temperature=0), recipe))
    limits = card.bytes_per_second(device), card.flops_per_second(device)
    share = (sampled_s - greedy_s) / least_step_s(spec, rows, scale.load.prompt_tokens, *limits)
    figures = {"share_of_a_step": share, "us": 1e6 * sampled_s, "greedy_us": 1e6 * greedy_s}
    return held_to(figures, {"under 3% of a step": share < 0.03}, card.card_name(device))


def _seconds(logits: torch.Tensor, recipe: SamplingParams, device: str) -> float:
    count, vocab_size = logits.shape
    rows, params, ids = np.zeros(count, LOGIT_ROW), np.zeros(count, SLOT_PARAMS), np.zeros(count, np.int32)
    rows["slot"], rows["logprobs"] = np.arange(count), -1
    rows["key"] = np.random.default_rng(0).integers(2**32, size=(count, 2))
    for record in params:
        write_params(record, Admission(0, ids, 0, recipe, None))
    arrays = (rows, params, ids, ids, np.zeros(count, SAMPLE))
    *records, samples = (torch.tensor(each.view(np.int32).reshape(count, -1), device=device) for each in arrays)
    call = partial(
        sample, Logits.split(logits, [vocab_size]), Rows(*records), Needs.of(rows, params, vocab_size), samples
    )
    return card.seconds_per_call(call, device)
