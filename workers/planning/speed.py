"""Which of a model's operations will be slow on a back end."""

from lockstep.workers.decoder.trace import trace
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.tuning import FAST_PATHS
from lockstep.workers.specs.model import ModelSpec


def slow_operations(spec: ModelSpec, config: WorkerConfig) -> list[str]:
    """Name those that a back end with kernels runs by their PyTorch definitions."""
    if config.backend == "reference":
        return []
    calls = trace(spec, Shard(), config.max_model_len, DummyWeights(spec, Shard()))
    return sorted(
        {call.operation.name for call in calls}.union(config.failed_operations or []) - config.kernels - FAST_PATHS
    )
