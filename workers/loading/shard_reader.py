"""One rank's slices of the weights, read from a checkpoint or made up."""

import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from workers.errors import ModelError
from workers.loading.checkpoint import index_checkpoint
from workers.loading.tensors import DTYPES, Array, Weight, WeightSource, convert
from workers.models.families import FAMILIES
from workers.models.spec import ModelSpec
from workers.sharding import Shard, count_parameters, layers_with, slice_weights


class ShardReader:
    """Reads only the rank's slices, one weight at a time."""

    def __init__(self, folder: Path, spec: ModelSpec, shard: Shard) -> None:
        self._folder = folder
        self._spec = spec
        self._family = FAMILIES[spec.family]
        self._slices = slice_weights(spec, shard)
        self._tensors = index_checkpoint(folder)

    def check(self) -> None:
        """Raise `ModelError` unless every weight is there, in the shape that the config gives."""
        for role in self._slices:
            for layer in layers_with(self._spec, role):
                self.read(role, layer)

    def read(self, role: str, layer: int = 0) -> Weight:
        source, part = self._family.sources[role], self._slices[role]
        module = source.module.format(layer=layer)
        fused = source.fused or (role,)
        sizes = [self._slices[other].shape[0] for other in fused]
        offset = sum(sizes[: fused.index(role)])
        rows = slice(offset + part.ranges[0].start, offset + part.ranges[0].stop)
        columns = [slice(side.start, side.stop) for side in part.ranges[1:]]
        shape = (sum(sizes), *part.shape[1:])
        if source.transposed:
            values = self._map(f"{module}.weight", shape[::-1]).T
        else:
            values = self._map(f"{module}.weight", shape)
        bias = self._map(f"{module}.bias", shape[:1])[rows] if part.has_bias else None
        return Weight(values[rows, *columns], bias)

    def _map(self, name: str, shape: tuple[int, ...]) -> Array:
        tensor = self._tensors.get(self._family.prefix + name) or self._tensors.get(name)
        if tensor is None:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"{tensor.name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor.map()


class DummyWeights:
    """Random weights for `--load-format dummy`. They repeat, so that a large model loads at copying speed."""

    _DISTINCT_VALUES = 100_003

    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        self._slices = slice_weights(spec, shard)
        self._dtype = DTYPES.get(spec.dtype, DTYPES["float32"])

    def read(self, role: str, layer: int = 0) -> Weight:
        part = self._slices[role]
        shape = tuple(map(len, part.ranges))
        if len(shape) == 1:
            values = np.ones(shape, np.float32)
        else:
            random = np.random.default_rng([zlib.crc32(role.encode()), layer, *(r.start for r in part.ranges)])
            some = convert(random.standard_normal(self._DISTINCT_VALUES, np.float32) * 0.02, self._dtype)
            values = np.resize(some.view(f"u{some.itemsize}"), shape).view(self._dtype)
        return Weight(values, np.zeros(shape[0], np.float32) if part.has_bias else None)


class ReportedWeights:
    """Tells `report` what fraction of the shard has been read."""

    def __init__(self, source: WeightSource, spec: ModelSpec, shard: Shard, report: Callable[[float], None]):
        self._source = source
        self._slices = slice_weights(spec, shard)
        self._total = count_parameters(spec, shard)
        self._done = 0
        self._report = report

    def read(self, role: str, layer: int = 0) -> Weight:
        self._report(self._done / self._total)
        self._done += self._slices[role].size
        return self._source.read(role, layer)
