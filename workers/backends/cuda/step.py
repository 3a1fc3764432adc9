"""A batch as the records that the kernels read, packed into one array so that one copy sends it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.cuda.kernels.attention import Tiles
from workers.backends.cuda.kernels.records import MERGE, TILE, TOKEN, words_in
from workers.backends.cuda.kernels.tiling import AttentionPlan
from workers.batch import Batch, expand_runs

_RECORDS = (TOKEN, TILE, TILE, MERGE)
_SHORTEST_SPLIT = 128
"""Fewer keys than this are read sooner than their result is merged."""

Records = NDArray[np.void]
Integers = NDArray[np.int32]


@dataclass(frozen=True)
class Step:
    """Views of the device's copy."""

    tokens: Tensor
    tiles: Tiles


class Layout(NamedTuple):
    """How many records of each kind there are. Steps of one layout run the same launches on the same memory."""

    tokens: int
    prefills: int
    decodes: int
    merges: int

    @classmethod
    def of_decodes(cls, rows: int, plan: AttentionPlan) -> "Layout":
        """Return the layout that holds any step of up to `rows` decodes, however long they are."""
        if plan.invariant:
            return cls(rows, rows, 0, 0)
        return cls(rows, 0, rows + plan.extra_tiles, min(rows, plan.extra_tiles))

    @classmethod
    def largest(cls, tokens: int, plan: AttentionPlan) -> "Layout":
        return cls(tokens, tokens, plan.extra_tiles, plan.extra_tiles)

    @property
    def sizes(self) -> list[int]:
        """In words."""
        return [count * words_in(record) for count, record in zip(self, _RECORDS, strict=True)]

    def view(self, words: Tensor) -> Step:
        sections = words[: sum(self.sizes)].split(self.sizes)
        tokens, *tiles = (
            section.view(count, words_in(record))
            for section, count, record in zip(sections, self, _RECORDS, strict=True)
        )
        return Step(tokens, Tiles(*tiles))


def pack(batch: Batch, plan: AttentionPlan, layout: Layout | None = None) -> tuple[Integers, Layout]:
    """Return the batch's words, padded to `layout` if there is one, and their layout."""
    tokens = _fill(TOKEN, live=1, slot=batch.token_slots, position=batch.positions)
    rows = batch.counts.cumsum(dtype=np.int32) - batch.counts
    decoding = (batch.counts == 1) & (not plan.invariant)
    slots, starts, rest = batch.slots, batch.starts, ~decoding
    prefills = _prefill_tiles(slots[rest], rows[rest], starts[rest], batch.counts[rest], plan)
    decodes, merges = _decode_tiles(slots[decoding], rows[decoding], starts[decoding], plan)
    sections = (tokens, prefills, decodes, merges)
    layout = layout or Layout(*map(len, sections))
    words = np.zeros(sum(layout.sizes), np.int32)
    first = 0
    for section, size in zip(sections, layout.sizes, strict=True):
        words[first : first + size][: section.nbytes // 4] = section.view(np.int32)
        first += size
    return words, layout


def _prefill_tiles(slots: Integers, rows: Integers, starts: Integers, counts: Integers, plan: AttentionPlan) -> Records:
    """Cut each sequence's rows into tiles. The longest go first, so that none is left running alone."""
    each = plan.tokens_per_tile
    owner, index = _enumerate(-(-counts // each))
    offset = index * each
    count, position = np.minimum(counts[owner] - offset, each), starts[owner] + offset
    order = np.argsort(-(position + count), kind="stable")
    owner, offset, count, position = owner[order], offset[order], count[order], position[order]
    return _fill(
        TILE, count=count, slot=slots[owner], row=rows[owner] + offset, position=position, key_stop=position + count
    )


def _decode_tiles(slots: Integers, rows: Integers, positions: Integers, plan: AttentionPlan) -> tuple[Records, Records]:
    """Split the sequences that hold more than their share of all keys, and list the merges that follow.

    A split sequence has fewer extra tiles than it has shares, so there are fewer than `plan.extra_tiles`.
    """
    order = np.argsort(-positions, kind="stable")
    slots, rows, lengths = slots[order], rows[order], positions[order] + 1
    turn = plan.decode.keys
    turns = -(-lengths // turn)
    share = max(-(-int(turns.sum()) // max(plan.extra_tiles, 1)), -(-_SHORTEST_SPLIT // turn))
    parts = -(-turns // share)
    owner, index = _enumerate(parts)
    tiles = _fill(
        TILE,
        count=1,
        slot=slots[owner],
        row=rows[owner],
        position=lengths[owner] - 1,
        key_start=turns[owner] * index // parts[owner] * turn,
        key_stop=np.minimum(turns[owner] * (index + 1) // parts[owner] * turn, lengths[owner]),
        partial=parts[owner] > 1,
    )
    split = parts > 1
    return tiles, _fill(MERGE, parts=parts[split], row=rows[split], first_tile=(parts.cumsum() - parts)[split])


def _enumerate(counts: Integers) -> tuple[NDArray[np.intp], Integers]:
    """For each of `counts[i]` items of each i in turn, return i and the item's number."""
    return np.arange(len(counts)).repeat(counts), expand_runs(np.zeros_like(counts), counts)


def _fill(record: np.dtype[np.void], **fields: int | NDArray[np.generic]) -> Records:
    records = np.zeros(np.broadcast(*fields.values()).size, record)
    for name, values in fields.items():
        records[name] = values
    return records
