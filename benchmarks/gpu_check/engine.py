"""The real controller, engine and rank against transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.small_model import SmallModel
from cluster.controller.local import LocalGroup
from cluster.group.config import GroupConfig

FLOAT16_TOLERANCE = 0.02


def checks(setting: Setting) -> Iterator[Check]:
    model = SmallModel(setting)
    yield Check("engine with graphs", partial(_generate, model, FLOAT16_TOLERANCE))
    yield Check("engine without graphs", partial(_generate, model, FLOAT16_TOLERANCE, enforce_eager=True))
    yield Check("engine, deterministic", partial(_generate_alone_and_together, model))
    if setting.device == "cuda":
        yield Check("engine in bfloat16", partial(_generate, model, 0.15, dtype="bfloat16"))
        yield Check("engine with an fp8 cache", partial(_generate, model, 0.5, kv_cache_dtype="fp8"))


def _generate(model: SmallModel, tolerance: float, **options: Any) -> Figures:
    requests = model.requests("together")
    with LocalGroup(GroupConfig(model.worker(**options))) as group:
        generations = group.generate(requests)
        assert not group.status().incidents, f"the group failed on the way: {group.status().incidents}"
    return model.judge(requests, generations, tolerance)


def _generate_alone_and_together(model: SmallModel) -> Figures:
    requests = model.requests("together")
    with LocalGroup(GroupConfig(model.worker(deterministic=True)), enable_prefix_caching=False) as group:
        together = group.generate(requests)
        (alone,) = group.generate([replace(requests[1], id="alone")])
    assert alone.logprobs == together[1].logprobs, "a request's logprobs depend on its batch"
    return model.judge(requests, together, FLOAT16_TOLERANCE)
