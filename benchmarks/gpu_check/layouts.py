"""Pipeline stages and whole experts, on two ranks, of which one is killed while they generate."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.gpu_check.engine import FLOAT16_TOLERANCE
from benchmarks.gpu_check.regroup import kill_and_regroup
from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.small_model import SmallModel
from lockstep.cluster.group.config import GroupConfig


def checks(setting: Setting) -> Iterator[Check]:
    yield Check("two stages, a kill and a regroup", partial(_stages, setting, 1))
    yield Check("whole experts, a kill and a regroup", partial(_whole_experts, setting))
    if setting.device == "cuda":
        yield Check("two stages of two ranks, a kill and a regroup", partial(_stages, setting, 2))


def _stages(setting: Setting, tensor_size: int) -> Figures:
    """Not a Llama, as other checks in this process keep theirs in the folder of that name."""
    model = SmallModel(setting, "mistral", num_hidden_layers=2, tie_word_embeddings=True)
    config = GroupConfig(model.worker(stage_layers=[1, 1]), size=2 * tensor_size)
    return kill_and_regroup(setting, model, config, FLOAT16_TOLERANCE)


def _whole_experts(setting: Setting) -> Figures:
    """In float32, as in 16 bits a near tie would send a token to another expert."""
    model = SmallModel(setting, "qwen3_moe", num_experts=7, num_experts_per_tok=2, moe_intermediate_size=64)
    worker = model.worker(dtype="float32")
    worker = replace(worker, model=replace(worker.model, expert_parallel=True))
    return kill_and_regroup(setting, model, GroupConfig(worker, size=2), 0.002)
