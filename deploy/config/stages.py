"""The pipeline stages that `--pipeline-parallel-size` and `VLLM_PP_LAYER_PARTITION` ask for."""

import os
from bisect import bisect
from dataclasses import replace
from itertools import accumulate

from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.workers.planning.stages import StageBalancer, stage_starts
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.model import ModelSpec

PARTITION = "VLLM_PP_LAYER_PARTITION"


def with_stages(settings: Settings, spec: ModelSpec, worker: WorkerConfig) -> WorkerConfig:
    if settings.pipeline_parallel_size == 1:
        return worker
    layers = read_partition(settings, spec) or StageBalancer(spec, worker).cut(settings.pipeline_parallel_size)
    return replace(worker, stage_layers=layers)


def read_partition(settings: Settings, spec: ModelSpec) -> list[int] | None:
    """Return each stage's layers, if the operator fixed them. Raise `SettingsError` if the model cannot be cut so."""
    stages, layers, starts = settings.pipeline_parallel_size, len(spec.layers), stage_starts(spec)
    if stages > len(starts):
        reason = f"this model has {layers} layer{'s' * (layers > 1)}"
        if len(starts) < layers:
            reason += f", and a stage can start only at the {len(starts)} that have an indexer of their own"
        raise SettingsError(f"--pipeline-parallel-size is {stages}, but {reason}: use at most {len(starts)}")
    text = os.environ.get(PARTITION, "").strip()
    if not text or stages == 1:
        return None
    try:
        counts = [int(word) for word in text.split(",")]
    except ValueError:
        raise SettingsError(f"{PARTITION} must list the layers of each stage, as in 31,30, not {text!r}") from None
    given = f"{PARTITION} is {','.join(map(str, counts))}"
    if len(counts) != stages:
        raise SettingsError(f"{given}, but --pipeline-parallel-size is {stages}: give one number for each stage")
    if min(counts) < 1:
        raise SettingsError(f"{given}, but each stage needs at least one layer")
    if sum(counts) != layers:
        raise SettingsError(f"{given}, which adds up to {sum(counts)} layers, but this model has {layers}")
    for start in accumulate(counts[:-1]):
        if start not in starts:
            nearest = " or ".join(map(str, starts[bisect(starts, start) - 1 :][:2]))
            raise SettingsError(
                f"{given}, but layer {start} shares an earlier layer's indexer, so no stage can start there: "
                f"cut after {nearest} layers"
            )
    return counts
