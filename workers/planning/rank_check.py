"""A rank's look at its own GPU or host, before it fetches or loads any weights."""

from lockstep.workers.planning.fit import Fit
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.resources import memory_capacity_bytes
from lockstep.workers.specs.model import ModelSpec


def require_rank_room(spec: ModelSpec, config: WorkerConfig, placement: Placement) -> None:
    """Compare with all the memory there is, not with what is free: a refusal is final, and a dead rank's returns."""
    memory_bytes = memory_capacity_bytes()
    if config.device == "cuda":
        import torch

        if placement.device_index >= torch.cuda.device_count() or not torch.cuda.is_available():
            return  # The back end says what is wrong with the machine.
        memory_bytes = torch.cuda.get_device_properties(placement.device_index).total_memory
    Fit(spec, config, placement.world_size, memory_bytes, only_stage=placement.stage).require_room()
