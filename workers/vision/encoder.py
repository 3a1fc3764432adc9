"""Encodes the images of a step, and keeps the features of one that a chunk ends in for the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lockstep.workers.batch import Batch
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard
from lockstep.workers.ops.images import ImageRows
from lockstep.workers.ops.interface import Ops
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.towers.gemma4 import Gemma4Spec
from lockstep.workers.specs.towers.qwen import QwenSpec
from lockstep.workers.specs.towers.siglip import SiglipSpec
from lockstep.workers.vision.gemma4 import Gemma4Tower
from lockstep.workers.vision.mrope import Mrope
from lockstep.workers.vision.qwen import QwenTower
from lockstep.workers.vision.siglip import SiglipTower
from lockstep.workers.vision.tower import AllReduce, Tower
from lockstep.workers.watch import Watch
from lockstep.workers.weights import WeightSource

_TOWERS: dict[type, type[Tower[Any]]] = {Gemma4Spec: Gemma4Tower, QwenSpec: QwenTower, SiglipSpec: SiglipTower}


class ImageEncoder:
    """What it computes follows from the plans alone, so a fresh rank makes the same all-reduces as its peers."""

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        config: WorkerConfig,
        weights: WeightSource,
        ops: Ops,
        watch: Watch,
        first_rotation_rows: Any,
        threads: int,
    ) -> None:
        assert spec.vision is not None
        self._ops, self._threads = ops, threads
        parts = Parts(ops, weights, shard, spec.vision.slices(shard), 0, (0, 0), config.max_model_len, None)
        self._tower = _TOWERS[type(spec.vision)](spec.vision, parts, watch) if spec.holds_tower else None
        """A later pipeline stage needs only the images' positions."""
        self._mrope = Mrope(spec, config, ops, first_rotation_rows) if spec.vision.rope_axes else None
        self._unfinished: dict[int, Tensor] = {}
        """By slot."""

    @contextmanager
    def step(self, batch: Batch, all_reduce: AllReduce) -> Iterator[None]:
        """Within this, the decoder's pass over `batch` takes its images in."""
        assert batch.images is not None
        torch.set_num_threads(self._threads)
        rows: list[int] = []
        features: list[Tensor] = []
        for index, chunk in batch.images.chunks.items():
            slot, start, count = (int(each[index]) for each in (batch.slots, batch.starts, batch.counts))
            row = int(batch.counts[:index].sum())
            for image in chunk.images if self._tower else ():
                whole = self._features(slot, image.pixels, all_reduce)
                first, end = max(start, image.position), min(start + count, image.end)
                rows += range(row + first - start, row + end - start)
                features.append(whole[:, first - image.position : end - image.position])
                self._unfinished[slot] = whole
            if self._mrope:
                self._mrope.enter(slot, row, start, count, chunk)
        self._unfinished = {slot: each for slot, each in self._unfinished.items() if slot in batch.images.unfinished}
        if rows:
            self._ops.image_rows = ImageRows(torch.tensor(rows, device=features[0].device), torch.cat(features, dim=1))
        try:
            yield
        finally:
            self._ops.image_rows = None
        if self._mrope:
            for index, chunk in batch.images.chunks.items():
                self._mrope.leave(int(batch.slots[index]), chunk)

    def _features(self, slot: int, pixels: Any, all_reduce: AllReduce) -> Tensor:
        assert self._tower is not None
        return self._tower.encode(pixels, all_reduce) if pixels.size else self._unfinished[slot]
