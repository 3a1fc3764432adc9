"""From a rank's settings to the source of its weights."""

import hashlib
from collections.abc import Callable

from workers.errors import ModelError
from workers.loading.checkpoint import list_weight_files
from workers.loading.dummy import DummyWeights
from workers.loading.hub import fetch_weights, identify_weights
from workers.loading.quantizing import QuantizingReader
from workers.loading.schemes import own_mode
from workers.loading.shard_reader import ReportedWeights, ShardReader
from workers.loading.tensors import WeightSource
from workers.messages import Progress, WorkerConfig
from workers.models.spec import ModelSpec
from workers.quantization.disk_cache import DiskCache
from workers.sharding import Shard, slice_weights


def open_weights(
    config: WorkerConfig,
    spec: ModelSpec,
    shard: Shard,
    threads: int = 1,
    report: Callable[[Progress], None] = lambda _: None,
) -> ReportedWeights:
    """Return a shard's weights, downloading them if need be, and quantized as the checkpoint or the config says.

    Their `spec` is the model to build from them: see `ShardReader.spec`.
    """
    mode = own_mode(spec, config.quantization)
    weights: WeightSource
    if config.load_format == "dummy":
        weights = DummyWeights(spec, shard, mode)
    else:
        report(Progress("fetching weights", 0))
        folder = fetch_weights(config.model, config.load_format)
        weights = reader = ShardReader(folder, spec, shard, config.load_format)
        spec = reader.spec
        identity = identify_weights(config.model, config.load_format)
        if config.weights not in (None, identity):
            raise ModelError(f"{config.model.name} is not the checkpoint that the server started with: restart it")
        if mode:
            # A folder's identity only samples its files, so it may miss an edit that their times show.
            files = [] if config.model.commit else list_weight_files(folder, config.load_format)
            times = [(folder / name).stat().st_mtime_ns for name in files]
            key = hashlib.sha256(f"{identity} {times}".encode()).hexdigest()[:24]
            weights = QuantizingReader(reader, slice_weights(spec, shard), mode, DiskCache(f"{key}-{mode}"), threads)
    return ReportedWeights(weights, spec, shard, lambda done: report(Progress("loading weights", done)))
