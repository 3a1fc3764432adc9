"""One rank's slices of the weights, read from a checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.checkpoint import index_checkpoint
from lockstep.workers.loading.formats import QuantizedMatrix, StoredModule, open_quantized
from lockstep.workers.loading.renaming import stores_another_head, with_usual_names
from lockstep.workers.loading.schemes import arrives_as_floats
from lockstep.workers.loading.wanted import WantedTensors
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.specs.family import Location
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import Array, Weight, WeightSource, dequantize, join, stack


class ShardReader:
    """Reads only the rank's slices, one weight at a time."""

    def __init__(self, folder: Path, spec: ModelSpec, shard: Shard, load_format: str = "auto") -> None:
        self._folder = folder
        self._family = FAMILIES[spec.family]
        stored = index_checkpoint(folder, load_format, WantedTensors(spec, shard))
        self._tensors = with_usual_names(stored, spec, self._family)
        if scaled := next((name for name in self._tensors if name.endswith(".act.scales")), None):
            raise ModelError(f"{scaled} rescales an activation, which is not supported: use a GPTQ or 16-bit model")
        untied = spec.tied_embeddings and stores_another_head(self._tensors, self._family)
        self.spec = replace(spec, tied_embeddings=False) if untied else spec
        """As in transformers, a stored head that differs from the embedding outranks a config that ties them."""
        self._slices = ModelSlices(self.spec, shard)

    def check(self) -> None:
        """Raise `ModelError` unless every weight is there, in the shape that the config gives."""
        for role, layer, part in self._slices:
            for expert in part.held_experts:
                self._open(self._locate(role, layer, expert))

    def read(self, role: str, layer: int = 0, expert: int = 0, *, columns: range | None = None) -> Weight:
        """Read the rank's outputs of a weight, and its inputs unless `columns` names others."""
        location = self._locate(role, layer, expert)
        stored, biases = self._open(location)
        columns = columns or location.columns
        bias = None if biases is None else _take(biases, location)
        if not isinstance(stored, QuantizedMatrix):
            return Weight(_take(stored if columns is None else stored[:, columns.start : columns.stop], location), bias)
        assert columns is not None
        weight = stack(*(stored.take(rows, columns) for rows in location.rows))._replace(bias=bias)
        return dequantize(weight) if arrives_as_floats(role, self._slices[layer][role]) else weight

    def _locate(self, role: str, layer: int, expert: int) -> Location:
        return self._family.locate(self._slices[layer], role, layer, expert)

    def _open(self, location: Location) -> tuple[Array | QuantizedMatrix, Array | None]:
        """Map a whole stored weight, outputs first, and its bias if this rank needs it."""
        module = self._find(location)
        if location.has_bias and not module.find("bias"):
            raise self._missing(location, "bias")
        bias = module.map("bias", location.shape[:1]) if location.has_bias else None
        if module.is_quantized and self.spec.quantization and location.columns is not None:
            if location.transposed and not module.find("qweight"):
                raise ModelError(f"{module.name} is both transposed and quantized, which is not supported")
            return open_quantized(module, self.spec.quantization, location.shape), bias
        if not module.find("weight"):
            raise ModelError(f"{module.name} is quantized, but config.json has no quantization_config to say how")
        if location.transposed:
            return module.map("weight", location.shape[::-1]).T, bias
        return module.map("weight", location.shape), bias

    def _find(self, location: Location) -> StoredModule:
        for name in location.modules:
            if (module := StoredModule(name, self._tensors)).exists:
                return module
        raise self._missing(location, "weight")

    def _missing(self, location: Location, suffix: str) -> ModelError:
        name = location.modules[0].removeprefix(self._family.prefix)
        remedy = ": to serve text alone, pass --language-model-only" if name.startswith(("vision", "visual")) else ""
        return ModelError(f"the checkpoint in {self._folder} has no tensor {name}.{suffix}{remedy}")


class ReportedWeights:
    """Tells `report` what fraction of the shard has been read."""

    def __init__(self, source: WeightSource, spec: ModelSpec, shard: Shard, report: Callable[[float], None]):
        self._source, self.spec = source, spec
        self._slices = ModelSlices(spec, shard)
        self._done = 0
        self._report = report

    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight:
        self._report(min(1, self._done / self._slices.parameters))
        self._done += self._slices[layer][role].size
        return self._source.read(role, layer, expert)


def _take(values: Array, location: Location) -> Array:
    return join([values[rows.start : rows.stop] for rows in location.rows])
