"""Which layers share a block table, and how many blocks a sequence needs.

Layers of one kind form cache groups, each with its own table. All groups have room for the same number of
layers, so that blocks are of one size and come from one pool. A rank's cache is [depth, 2, blocks, ...].
Layers with recurrent state hold no blocks, and share one more table, which is the last.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.cache_kinds import CacheKind, RecurrentState


@dataclass(frozen=True)
class CacheLayout:
    kinds: tuple[CacheKind, ...]
    """For each group."""
    depth: int
    """The layers that one block has room for."""
    places: tuple[tuple[int, int], ...]
    """For each layer: its table, and its index within `depth` or among the recurrent layers."""
    states: RecurrentState | None = None

    @property
    def tables(self) -> int:
        return len(self.kinds) + (self.states is not None)


@cache
def lay_out_cache(layer_kinds: tuple[CacheKind | RecurrentState | None, ...], tokens_per_state: int = 1) -> CacheLayout:
    """A layer with no mixer has None, and a place that nothing reads."""
    paged = _group_layers([kind for kind in layer_kinds if isinstance(kind, CacheKind)])
    paged_places, places, recurrent = iter(paged.places), [], 0
    for kind in layer_kinds:
        places.append(next(paged_places) if isinstance(kind, CacheKind) else (len(paged.kinds), recurrent))
        recurrent += isinstance(kind, RecurrentState)
    states = RecurrentState(recurrent, tokens_per_state) if recurrent else None
    return replace(paged, places=tuple(places), states=states)


def lay_out_stage(
    whole: CacheLayout, layer_kinds: tuple[CacheKind | RecurrentState | None, ...], stage: range
) -> CacheLayout:
    """A stage has all of the model's tables, and spreads its own layers over them, so its blocks are shallower."""
    groups = {kind: [group for group, each in enumerate(whole.kinds) if each == kind] for kind in whole.kinds}
    counts = Counter(layer_kinds[layer] for layer in stage)
    depth = max(1, *(blocks_for(counts[kind], len(own)) for kind, own in groups.items()))
    places, recurrent = list(whole.places), 0
    seen: Counter[CacheKind] = Counter()
    for layer in stage:
        if isinstance(kind := layer_kinds[layer], CacheKind):
            nth, index = divmod(seen[kind], depth)
            places[layer] = groups[kind][nth], index
            seen[kind] += 1
        elif kind is not None:
            places[layer] = len(whole.kinds), recurrent
            recurrent += 1
    return CacheLayout(whole.kinds, depth, tuple(places), whole.states and replace(whole.states, layers=recurrent))


def _group_layers(layer_kinds: list[CacheKind]) -> CacheLayout:
    """Take the deepest groups that leave no more than a tenth of the room unused."""
    counts = Counter(layer_kinds)

    def room(depth: int) -> int:
        return sum(blocks_for(count, depth) * depth for count in counts.values())

    depth = max(depth for depth in range(1, max(counts.values()) + 1) if room(depth) <= 1.1 * len(layer_kinds))
    groups: dict[tuple[CacheKind, int], int] = {}
    seen: Counter[CacheKind] = Counter()
    places = []
    for kind in layer_kinds:
        nth, index = divmod(seen[kind], depth)
        places.append((groups.setdefault((kind, nth), len(groups)), index))
        seen[kind] += 1
    return CacheLayout(tuple(kind for kind, _ in groups), depth, tuple(places))


@dataclass(frozen=True)
class BlockDemand:
    """What one sequence asks of the pool, if no step computes more than `step_tokens` of it."""

    kinds: tuple[CacheKind, ...]
    """For each cache group."""
    block_size: int
    step_tokens: int
    states: RecurrentState | None = None

    def blocks(self, tokens: int) -> int:
        """Count the most blocks that it must hold at once on its way to `tokens`."""
        return sum(kind.peak_blocks(tokens, self.block_size, self.step_tokens) for kind in self.kinds)

    def context(self, num_blocks: int, max_model_len: int) -> int:
        """Return the longest sequence that fits in `num_blocks`."""
        return bisect_right(range(1, max_model_len + 1), num_blocks, key=self.blocks)
