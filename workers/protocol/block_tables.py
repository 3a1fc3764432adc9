"""Block tables as one flat array, and the digest that shows two copies of them to be equal.

The digest is a sum of block numbers times odd multipliers, modulo 2**64. So any one wrong entry changes
it, the controller can keep it up edit by edit, and a rank gets it from its array with one product.
"""

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.protocol.sampling import mix64

NULL_BLOCK = 0
"""Fills the unused part of a table. No sequence is ever given it."""

DIGEST_MASK = 2**64 - 1


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def slot_multipliers(groups: int, slots: int) -> NDArray[np.uint64]:
    """Return [groups, slots]."""
    return _odd_words(2**32, groups * slots).reshape(groups, slots)


def index_multipliers(width: int) -> NDArray[np.uint64]:
    return _odd_words(0, width)


def _odd_words(first: int, count: int) -> NDArray[np.uint64]:
    return mix64(np.arange(first, first + count, dtype=np.uint64)) | np.uint64(1)


class BlockTables:
    """A rank's tables in host memory. `array` [cache groups, slots, width] is what attention reads."""

    def __init__(self, groups: int, slots: int, width: int) -> None:
        self.array = np.full((groups, slots, width), NULL_BLOCK, np.int32)
        self.by_slot = slot_multipliers(groups, slots)
        self.by_index = index_multipliers(width)

    def clear(self, slot: int | slice) -> None:
        self.array[:, slot] = NULL_BLOCK

    def edit(self, edits: NDArray[np.int32]) -> None:
        if len(edits):
            groups, slots, indexes, blocks = edits.T
            self.array[groups, slots, indexes] = blocks

    def digest(self, slots: NDArray[np.int32], width: int) -> int:
        """Digest the tables of `slots`, which hold the null block after their first `width` entries."""
        rows = self.array[:, slots, :width].astype(np.uint64) @ self.by_index[:width]
        return int(np.vdot(rows, self.by_slot[:, slots]))


class DigestedTables(BlockTables):
    """Keeps each slot's digest up edit by edit, so that a step's costs the same however long its sequences are.

    It vouches only for the edits, so the array that attention reads must be held to its digest by other means.
    """

    def __init__(self, groups: int, slots: int, width: int) -> None:
        super().__init__(groups, slots, width)
        self._digests = np.zeros(slots, np.uint64)

    def clear(self, slot: int | slice) -> None:
        super().clear(slot)
        self._digests[slot] = 0

    def edit(self, edits: NDArray[np.int32]) -> None:
        self.apply(edits)

    def apply(self, edits: NDArray[np.int32]) -> NDArray[np.int64]:
        """Make the edits, and return [entries, 2]: each place in the flat array that they touch, and its new value."""
        places = np.unique(np.ravel_multi_index(tuple(edits.T[:3]), self.array.shape))
        old = self.array.ravel()[places].astype(np.uint64)
        super().edit(edits)
        new, (groups, slots, indexes) = self.array.ravel()[places], np.unravel_index(places, self.array.shape)
        changes = (new.astype(np.uint64) - old) * self.by_index[indexes] * self.by_slot[groups, slots]
        np.add.at(self._digests, slots, changes)
        return np.stack([places, new], 1)

    def digest(self, slots: NDArray[np.int32], width: int) -> int:
        return int(self._digests[slots].sum())
