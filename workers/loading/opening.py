"""From a rank's settings to the source of its weights."""

from collections.abc import Callable
from functools import cache, partial

from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.loading.guard import CheckpointGuard, GuardedDiskCache, GuardedWeights
from lockstep.workers.loading.hub import fetch_weights
from lockstep.workers.loading.quantizing import QuantizingReader
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.loading.shard_reader import ReportedWeights, ShardReader
from lockstep.workers.loading.wanted import WantedTensors
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import LoadProgress
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import Weight, WeightSource


def open_weights(
    config: WorkerConfig,
    spec: ModelSpec,
    shard: Shard,
    threads: int = 1,
    report: Callable[[LoadProgress], None] = lambda _: None,
) -> ReportedWeights:
    """Return a shard's weights, downloading them if need be, and quantized as the checkpoint or the config says.

    Their `spec` is the model to build from them: see `ShardReader.spec`.
    """
    mode = own_mode(spec, config.quantization)
    weights: WeightSource
    if config.load_format == "dummy":
        weights = DummyWeights(spec, shard, mode)
    else:
        report(LoadProgress("fetching weights", 0))
        wanted = WantedTensors(spec, shard)
        folder = fetch_weights(config.model, config.load_format, wanted)
        guard = CheckpointGuard(config, folder, wanted)
        weights = reader = guard.read(partial(ShardReader, folder, spec, shard, config.load_format))
        spec = reader.spec
        if mode:
            weights = QuantizingReader(reader, ModelSlices(spec, shard), mode, GuardedDiskCache(guard, mode), threads)
        weights = GuardedWeights(weights, guard)
    return ReportedWeights(weights, spec, shard, lambda done: report(LoadProgress("loading weights", done)))


class LazyWeights:
    """Opens the checkpoint when it is first asked for something, which a rank that inherits its weights never does."""

    def __init__(self, opening: Callable[[], ReportedWeights]) -> None:
        self._open = cache(opening)

    @property
    def spec(self) -> ModelSpec:
        return self._open().spec

    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight:
        return self._open().read(role, layer, expert)
