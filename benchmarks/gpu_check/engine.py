"""The real controller, engine and rank against transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.small_model import SmallModel
from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.engine.config import Speculation
from lockstep.cluster.group.config import GroupConfig
from lockstep.workers.protocol.tuning import ANY

FLOAT16_TOLERANCE = 0.02


def checks(setting: Setting) -> Iterator[Check]:
    model = SmallModel(setting)
    yield Check("engine with graphs", partial(_generate, model, FLOAT16_TOLERANCE))
    yield Check("engine without graphs", partial(_generate, model, FLOAT16_TOLERANCE, enforce_eager=True))
    yield Check("engine, deterministic", partial(_generate_alone_and_together, model))
    if setting.device == "cuda":
        yield Check("engine in bfloat16", partial(_generate, model, 0.15, dtype="bfloat16"))
        yield Check("engine with an fp8 cache", partial(_generate, model, 0.5, kv_cache_dtype="fp8"))


def checks_of_features(setting: Setting) -> Iterator[Check]:
    """For real graphs. Without a card, the tests run these features through the back end."""
    layers = ["sliding_attention", "full_attention"]
    windowed = SmallModel(setting, "gemma3_text", num_hidden_layers=2, layer_types=layers, sliding_window=12)
    mixture = SmallModel(setting, "qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=64)
    plain, drafting = SmallModel(setting), Speculation(shortest_match=1)  # Then random prompts give drafts too.
    factors = {"short_factor": [1.5] * 32, "long_factor": [4.0] * 32}
    rope = {"original_max_position_embeddings": 40, "rope_parameters": {"rope_type": "longrope", **factors}}
    yield Check("engine with biased keys", partial(_generate, SmallModel(setting, "qwen2"), 0.15, dtype="bfloat16"))
    yield Check("engine with longrope", partial(_cross, SmallModel(setting, "phi3", pad_token_id=None, **rope)))
    yield Check("engine in int8", partial(_generate, plain, 0.25, quantization="int8"))
    yield Check("engine in FP8", partial(_generate, plain, 0.6, quantization="fp8"))
    flash = {ANY: {"flash_from_rows": 1}}
    yield Check(
        "engine with flash attention", partial(_generate, plain, FLOAT16_TOLERANCE, tuning=flash, enforce_eager=True)
    )
    yield Check("engine with drafts", partial(_generate, plain, FLOAT16_TOLERANCE, drafting))
    # In float32: Gemma overflows float16, and in 16 bits a near tie would send a token to another expert.
    yield Check("engine with a window", partial(_generate, windowed, 0.002, dtype="float32"))
    yield Check("engine with experts", partial(_generate, mixture, 0.002, dtype="float32"))


def _generate(model: SmallModel, tolerance: float, speculation: Speculation | None = None, **options: Any) -> Figures:
    requests = model.requests("together")
    worker = model.worker(max_draft_tokens=speculation.tokens if speculation else 0, **options)
    with LocalGroup(GroupConfig(worker), speculation=speculation) as group:
        generations = group.generate(requests)
        assert not group.status().incidents, f"the group failed on the way: {group.status().incidents}"
    return model.judge(requests, generations, tolerance)


def _cross(model: SmallModel) -> Figures:
    """Transformers chooses the factors by the length of its input, so it judges one token at a time."""
    request = replace(model.requests("crossing")[0], tokens=list(range(37)), prompt_len=37, max_tokens=8)
    with LocalGroup(GroupConfig(model.worker())) as group:
        (generation,) = group.generate([request])
    worst = 0.0
    for index, (token, entry) in enumerate(zip(generation.tokens, generation.logprobs, strict=True)):
        expected = model.judge_tokens(request.tokens + generation.tokens[:index], [token], FLOAT16_TOLERANCE)
        worst = max(worst, abs(entry.logprob - float(expected)))
    assert len(generation.tokens) == request.max_tokens and worst <= FLOAT16_TOLERANCE, f"it is off by {worst:.2g}"
    return {"largest_logprob_difference": worst}


def _generate_alone_and_together(model: SmallModel) -> Figures:
    requests = model.requests("together")
    with LocalGroup(GroupConfig(model.worker(deterministic=True)), enable_prefix_caching=False) as group:
        together = group.generate(requests)
        (alone,) = group.generate([replace(requests[1], id="alone")])
    assert alone.logprobs == together[1].logprobs, "a request's logprobs depend on its batch"
    return model.judge(requests, together, FLOAT16_TOLERANCE)
