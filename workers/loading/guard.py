"""Makes sure that every byte that a rank loads belongs to one checkpoint, and that no later edit reaches it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import Wanted, list_weight_files
from lockstep.workers.loading.checksums import Stamp, stamp_of
from lockstep.workers.loading.hub import identify_weights
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.quantization.bit_packing import QWeight
from lockstep.workers.quantization.disk_cache import DiskCache
from lockstep.workers.quantization.params import QuantParams
from lockstep.workers.weights import Weight, WeightSource

T = TypeVar("T")


class CheckpointGuard:
    """Raises `ModelError` unless the files are those of `config.weights`, or else those that it first saw."""

    def __init__(self, config: WorkerConfig, folder: Path, wanted: Wanted) -> None:
        self._config, self._folder = config, folder
        self._paths = [folder / name for name in list_weight_files(folder, config.load_format, wanted)]
        self.identity, self.overrides_suffix = config.weights, config.model.overrides_suffix
        self._verify()

    @property
    def is_untouched(self) -> bool:
        return self._stamps() == self._verified

    def read(self, reading: Callable[[], T]) -> T:
        """Return what `reading` gives at a time when nothing is written to the files."""
        while True:
            try:
                result = reading()
            except Exception:
                if self.is_untouched:
                    raise
            else:
                if self.is_untouched:
                    return result
            self._verify()

    def _stamps(self) -> list[Stamp | None]:
        return [stamp_of(path) for path in self._paths]

    def _verify(self) -> None:
        self._verified = self._stamps()  # First, so that a write during the check is seen afterwards.
        source = self._config.model
        identity = identify_weights(source, self._config.load_format)
        if self.identity not in (None, identity):
            remedy = "delete the model from this node's hub cache" if source.commit else "put the old files back"
            raise ModelError(
                f"{self._folder} is not the checkpoint that the server started with, as its config or its weights "
                f"differ: {remedy}, or restart the server"
            )
        self.identity = identity


class GuardedWeights:
    """Gives copies, as a view of a file would show a later edit to a back end that keeps it."""

    def __init__(self, source: WeightSource, guard: CheckpointGuard) -> None:
        self._source, self._guard = source, guard

    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight:
        return self._guard.read(lambda: _copied(self._source.read(role, layer, expert)))


class GuardedDiskCache(DiskCache):
    """Keeps nothing that may have been quantized from other bytes than those of its key."""

    def __init__(self, guard: CheckpointGuard, mode: str) -> None:
        super().__init__(f"{guard.identity}{guard.overrides_suffix}-{mode}")
        self._guard = guard

    def save(self, name: str, qweight: QWeight, quant: QuantParams) -> None:
        if self._guard.is_untouched:
            super().save(name, qweight, quant)


def _copied(weight: Weight) -> Weight:
    quant = weight.quant and replace(weight.quant, **{name: _own(value) for name, value in vars(weight.quant).items()})
    return Weight._make(map(_own, weight._replace(quant=quant)))


def _own(value: Any) -> Any:
    """Files are mapped read-only, so an array that can be written to is no view of one."""
    if not isinstance(value, np.ndarray) or value.flags.writeable:
        return value
    return np.array(value.view(f"u{value.itemsize}")).view(value.dtype)  # Records copy slowly, and integers quickly.
