"""Which layers share a block table, and how many blocks a sequence needs.

Layers with one window form cache groups, each with its own table. All groups have room for the same number of
layers, so that blocks are of one size and come from one pool. A rank's cache is [depth, 2, blocks, ...].
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cache

from lockstep.workers.protocol.block_tables import blocks_for

Windows = tuple[int | None, ...]
"""How many tokens each layer or group sees, its own included; None for all."""
NO_WINDOWS: Windows = (None,)


@dataclass(frozen=True)
class CacheLayout:
    windows: Windows
    """For each group."""
    depth: int
    """The layers that one block has room for."""
    places: tuple[tuple[int, int], ...]
    """For each layer: its group, and its index within `depth`."""


@cache
def lay_out_cache(layer_windows: Windows) -> CacheLayout:
    """Take the deepest groups that leave no more than a tenth of the room unused."""
    counts = Counter(layer_windows)

    def room(depth: int) -> int:
        return sum(blocks_for(count, depth) * depth for count in counts.values())

    depth = max(depth for depth in range(1, max(counts.values()) + 1) if room(depth) <= 1.1 * len(layer_windows))
    groups: dict[tuple[int | None, int], int] = {}
    seen: Counter[int | None] = Counter()
    places = []
    for window in layer_windows:
        nth, index = divmod(seen[window], depth)
        places.append((groups.setdefault((window, nth), len(groups)), index))
        seen[window] += 1
    return CacheLayout(tuple(window for window, _ in groups), depth, tuple(places))


def first_block_seen(position: int, window: int | None, block_size: int) -> int:
    """Return the index of the first block that the token at `position` attends to. Those before it may be null."""
    return 0 if window is None else max(0, position - window + 1) // block_size


@dataclass(frozen=True)
class BlockDemand:
    """What one sequence asks of the pool, if no step computes more than `step_tokens` of it."""

    windows: Windows
    block_size: int
    step_tokens: int

    def blocks(self, tokens: int) -> int:
        """Count the most blocks that it must hold at once on its way to `tokens`."""
        whole = blocks_for(tokens, self.block_size)
        return sum(
            whole if window is None else min(whole, blocks_for(window + self.step_tokens - 2, self.block_size) + 1)
            for window in self.windows
        )

    def context(self, num_blocks: int, max_model_len: int) -> int:
        """Return the longest sequence that fits in `num_blocks`."""
        return bisect_right(range(1, max_model_len + 1), num_blocks, key=self.blocks)
