"""Transformers' own `generate`, on the same model and workloads."""

import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.workloads import SCALES, Workload

_LARGEST_BATCH = 64
"""It computes all prompts in one pass, and 256 of them do not fit in 80 GB. More would be run in turn."""


def checks(setting: Setting) -> Iterator[Check]:
    scale = SCALES[setting.device]
    load = scale.load._replace(sequences=min(scale.load.sequences, _LARGEST_BATCH))
    yield Check("transformers, batch 1", lambda: _time(setting.device, scale.single))
    yield Check("transformers, under load", lambda: _time(setting.device, load))


@cache
def _model(device: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(**SCALES[device].config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    _generate(model, Workload(1, 4, 2))  # The first call loads the kernels.
    return model


def _generate(model: Any, workload: Workload) -> int:
    """Return the number of new tokens, once the host has them."""
    shape = (workload.sequences, workload.prompt_tokens)
    prompts = torch.randint(model.config.vocab_size, shape, device=model.device)
    # Not cuDNN's attention, which torch may prefer: it builds a plan for each new length, so for each token.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        tokens = model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=workload.output_tokens, do_sample=False
        )
    return int(tokens.cpu().numel()) - prompts.numel()


def _time(device: str, workload: Workload) -> Figures:
    model, began = _model(device), time.perf_counter()
    count = _generate(model, workload)
    seconds = time.perf_counter() - began
    assert count == workload.sequences * workload.output_tokens, f"it stopped after {count} tokens"
    return {"tokens_per_s": count / seconds, "sequences": workload.sequences}
