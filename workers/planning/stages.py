"""Where to cut a model into pipeline stages.

The fullest stage limits the KV cache, and the busiest limits the throughput. So of the cuts that leave the fullest
stage nearly as small as it can be, this takes the one that leaves the busiest the least work. Work is counted as the
bytes of weights that one token reads. The cuts do not depend on the ranks in a stage, so they outlast a re-shard.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

from lockstep.workers.layers.latent_attention import LatentAttention
from lockstep.workers.layers.slices import Shard
from lockstep.workers.planning.drafter import drafter_bytes, set_up_drafter
from lockstep.workers.planning.footprint import read_bytes, weight_bytes
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.model import ModelSpec

_SLACK_SHARE, _SLACK_BYTES = 0.02, 512 * 2**20
"""To even out the work, the fullest stage may grow by the larger of these."""


def stage_starts(spec: ModelSpec) -> list[int]:
    """List the layers that a stage can start at. One that shares an indexer needs the layer that has it."""
    indexers = (layer.mixer.indexer if isinstance(layer.mixer, LatentAttention) else None for layer in spec.layers)
    return [index for index, indexer in enumerate(indexers) if not (indexer and indexer.is_shared)]


class StageBalancer:
    """Weighs each layer once, and then cuts the model into any number of stages."""

    def __init__(self, spec: ModelSpec, config: WorkerConfig) -> None:
        config, whole = replace(config, enable_lora=False), Shard()  # Adapters are small, and slow to count.
        text = replace(spec, vision=None, has_mtp_head=config.keeps_hidden)
        layers = [replace(text, stage=range(index, index + 1)) for index in range(len(spec.layers))]
        weighed = [(weight_bytes(layer, whole, config), read_bytes(layer, config)) for layer in layers]
        held, work = map(list, zip(*weighed, strict=True))
        if config.drafter:
            own_config, own = set_up_drafter(spec, config)
            held[-1] += drafter_bytes(layers[-1], whole, config)[0]
            work[-1] += config.max_draft_tokens * read_bytes(own, own_config)
        self._spec = spec
        self._tower_bytes = weight_bytes(replace(layers[0], vision=spec.vision), whole, config) - weighed[0][0]
        self._held_before, self._work_before = (list(accumulate(each, initial=0)) for each in (held, work))

    def cut(self, stages: int) -> list[int]:
        """Return how many layers each stage has. There must be no more stages than `stage_starts`."""
        least = max(self._held(*each) for each in pairwise(self._balance(stages, self._held)))
        most = least + max(_SLACK_SHARE * least, _SLACK_BYTES)

        def work(start: int, stop: int) -> float:
            return self._work_before[stop] - self._work_before[start] if self._held(start, stop) <= most else math.inf

        return [stop - start for start, stop in pairwise(self._balance(stages, work))]

    def _held(self, start: int, stop: int) -> int:
        tower = self._tower_bytes * (start < self._spec.image_depths)
        return self._held_before[stop] - self._held_before[start] + tower

    def _balance(self, stages: int, load: Callable[[int, int], float]) -> list[int]:
        """Return the bounds of the stages whose largest load is least. The sum of the loads' squares breaks ties."""
        bounds = [*stage_starts(self._spec), len(self._spec.layers)]
        loads = {stop: {start: load(start, stop) for start in bounds if start < stop} for stop in bounds}
        best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [0])}  # By where the stages so far end.
        for count in range(1, stages + 1):
            best = {
                stop: min(
                    (max(largest, loads[stop][start]), squares + loads[stop][start] ** 2, [*cuts, stop])
                    for start, (largest, squares, cuts) in best.items()
                    if start < stop
                )
                for stop in bounds[count:]
            }
        return best[bounds[-1]][2]
