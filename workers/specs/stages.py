"""A model as the pipeline stages that hold it. `workers.planning.stages` chooses where to cut."""

from dataclasses import replace
from itertools import accumulate, pairwise

from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.model import ModelSpec


def stage_specs(spec: ModelSpec, config: WorkerConfig) -> list[ModelSpec]:
    if config.stage_layers is None:
        return [spec]
    cuts = pairwise(accumulate(config.stage_layers, initial=0))
    return [replace(spec, stage=range(*cut), has_mtp_head=config.keeps_hidden) for cut in cuts]
