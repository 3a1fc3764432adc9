"""Which layers share a block table, and how many blocks a sequence needs.

Layers of one kind form cache groups, each with its own table. All groups have room for the same number of
layers, so that blocks are of one size and come from one pool. A rank's cache is [depth, 2, blocks, ...].
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cache

from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.cache_kinds import CacheKind


@dataclass(frozen=True)
class CacheLayout:
    kinds: tuple[CacheKind, ...]
    """For each group."""
    depth: int
    """The layers that one block has room for."""
    places: tuple[tuple[int, int], ...]
    """For each layer: its group, and its index within `depth`."""


@cache
def lay_out_cache(layer_kinds: tuple[CacheKind, ...]) -> CacheLayout:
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

    def blocks(self, tokens: int) -> int:
        """Count the most blocks that it must hold at once on its way to `tokens`."""
        return sum(kind.peak_blocks(tokens, self.block_size, self.step_tokens) for kind in self.kinds)

    def context(self, num_blocks: int, max_model_len: int) -> int:
        """Return the longest sequence that fits in `num_blocks`."""
        return bisect_right(range(1, max_model_len + 1), num_blocks, key=self.blocks)
