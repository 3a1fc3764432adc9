"""A batch as the records that the kernels read, packed into one array so that one copy sends it."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.attention import Tiles
from lockstep.workers.backends.cuda.kernels.flash import KEYS_A_COPY
from lockstep.workers.backends.cuda.kernels.records import MERGE, TILE, TOKEN, words_in
from lockstep.workers.backends.cuda.kernels.tiling import AttentionPlan
from lockstep.workers.batch import Batch, expand_runs

LONGEST_DECODE = 9
"""A sequence with no more rows than this, such as a token and its draft tokens, is limited by reading its keys."""
_SHORTEST_SPLIT = 128
"""Fewer keys than this are read sooner than their result is merged."""

Records = NDArray[np.void]
Integers = NDArray[np.int32]


@dataclass(frozen=True)
class Step:
    """Views of the device's copy."""

    tokens: Tensor
    tiles: list[Tiles]
    """For each of the plan's windows."""
    copies: Tensor
    """See `FlashRun`."""


class StepLayout(NamedTuple):
    """How many records of each kind there are. Steps of one layout run the same launches on the same memory."""

    tokens: int
    prefills: int
    decodes: int
    merges: int
    windows: int = 1
    """The decodes and merges are there once for each."""
    copies: int = 0

    @classmethod
    def of_decodes(cls, rows: int, plan: AttentionPlan) -> "StepLayout":
        """Return the layout that holds any step of decodes with up to `rows` rows, however long they are."""
        if plan.invariant:
            return cls(rows, rows, 0, 0, len(plan.windows))
        merges = min(rows, plan.extra_tiles * plan.tokens_per_decode)
        return cls(rows, 0, rows + plan.extra_tiles, merges, len(plan.windows))

    @classmethod
    def of_mixed(cls, rows: int, sequences: int, plan: AttentionPlan) -> "StepLayout":
        """Return the layout that holds any step with up to `rows` rows, of up to so many `sequences`."""
        if plan.invariant:
            return cls(rows, min(rows, rows // plan.tokens_per_tile + sequences), 0, 0, len(plan.windows))
        prefills = rows // plan.tokens_per_tile + min(sequences, rows // (LONGEST_DECODE + 1))
        decodes = min(rows, sequences * LONGEST_DECODE)
        return cls.of_decodes(decodes, plan)._replace(tokens=rows, prefills=min(rows, prefills))

    @classmethod
    def largest(cls, tokens: int, plan: AttentionPlan) -> "StepLayout":
        return cls.of_decodes(tokens, plan)._replace(prefills=tokens, copies=2 * tokens)

    @property
    def sizes(self) -> list[int]:
        """In words."""
        return [count * words_in(record) for count, record in self._sections]

    def view(self, words: Tensor) -> Step:
        sizes = self.sizes
        tokens, copies, prefills, *rest = (
            section.view(count, words_in(record))
            for section, (count, record) in zip(words[: sum(sizes)].split(sizes), self._sections, strict=True)
        )
        return Step(tokens, [Tiles(prefills, *pair) for pair in zip(rest[::2], rest[1::2], strict=True)], copies)

    @property
    def _sections(self) -> list[tuple[int, np.dtype[np.void]]]:
        by_window = [(self.decodes, TILE), (self.merges, MERGE)] * self.windows
        return [(self.tokens, TOKEN), (self.copies, TILE), (self.prefills, TILE), *by_window]


def pack(
    batch: Batch, plan: AttentionPlan, layout: StepLayout | None = None, flash: slice = slice(0)
) -> tuple[Integers, StepLayout]:
    """Return the batch's words, padded to `layout` if there is one, and their layout.

    The sequences in `flash` get copies of their keys in place of tiles.
    """
    tokens = _fill(TOKEN, live=1, slot=batch.token_slots, position=batch.positions)
    decoding = (batch.counts <= LONGEST_DECODE) & (not plan.invariant)
    prefilling, copies = ~decoding, _copies(batch, flash)
    prefilling[flash] = decoding[flash] = False
    prefills, whole = _cut(batch, prefilling, plan.tokens_per_tile), _cut(batch, decoding, plan.tokens_per_decode)
    by_window = [_split(whole, window, plan) for window in plan.windows]
    if layout is None:
        decodes, merges = (max(map(len, kind)) for kind in zip(*by_window, strict=True))
        layout = StepLayout(len(tokens), len(prefills), decodes, merges, len(by_window), len(copies))
    words = np.zeros(sum(layout.sizes), np.int32)
    first = 0
    for section, size in zip((tokens, copies, prefills, *chain(*by_window)), layout.sizes, strict=True):
        words[first : first + size][: section.nbytes // 4] = section.view(np.int32)
        first += size
    return words, layout


def _cut(batch: Batch, chosen: NDArray[np.bool_], each: int) -> Records:
    """Cut the chosen sequences into tiles of `each` rows. The longest go first, so that none is left running alone."""
    if not chosen.any():
        return np.zeros(0, TILE)
    owner, index = _enumerate(-(-batch.counts // each) * chosen)
    offset = index * each
    count, position = np.minimum(batch.counts[owner] - offset, each), batch.starts[owner] + offset
    row = (batch.counts.cumsum() - batch.counts)[owner] + offset
    tiles = _fill(TILE, count=count, slot=batch.slots[owner], row=row, position=position, key_stop=position + count)
    return tiles.take(np.argsort(-tiles["key_stop"], kind="stable"))


def _copies(batch: Batch, chosen: slice) -> Records:
    lengths = batch.starts[chosen] + batch.counts[chosen]
    if not len(lengths):
        return np.zeros(0, TILE)
    owner, index = _enumerate(-(-lengths // KEYS_A_COPY))
    start = index * KEYS_A_COPY
    return _fill(
        TILE,
        slot=batch.slots[chosen][owner],
        row=(lengths.cumsum() - lengths)[owner] + start,
        position=batch.starts[chosen][owner],
        key_start=start,
        key_stop=np.minimum(start + KEYS_A_COPY, lengths[owner]),
    )


def _split(whole: Records, window: int | None, plan: AttentionPlan) -> tuple[Records, Records]:
    """Split the tiles that see more than their share of all keys, and list the merges that follow.

    A split tile has fewer extra tiles than it has shares, so there are fewer than `plan.extra_tiles`.
    """
    turn = plan.decode.keys
    first_turn = np.maximum(whole["position"] - window + 1, 0) // turn if window else np.zeros_like(whole["position"])
    turns = -(-whole["key_stop"] // turn) - first_turn
    share = max(-(-int(turns.sum()) // max(plan.extra_tiles, 1)), -(-_SHORTEST_SPLIT // turn))
    parts = -(-turns // share)
    owner, index = _enumerate(parts)
    tiles = whole.take(owner)
    start, stop = ((first_turn[owner] + turns[owner] * edge // parts[owner]) * turn for edge in (index, index + 1))
    tiles["key_start"], tiles["key_stop"] = start, np.minimum(stop, tiles["key_stop"])
    tiles["partial"] = parts[owner] > 1
    owner, token = _enumerate(whole["count"] * (parts > 1))
    first_tile = (parts.cumsum() - parts)[owner]
    return tiles, _fill(MERGE, parts=parts[owner], row=whole["row"][owner] + token, first_tile=first_tile, token=token)


def _enumerate(counts: Integers) -> tuple[NDArray[np.intp], Integers]:
    """For each of `counts[i]` items of each i in turn, return i and the item's number."""
    return np.arange(len(counts)).repeat(counts), expand_runs(np.zeros_like(counts), counts)


def _fill(record: np.dtype[np.void], **fields: int | NDArray[np.generic]) -> Records:
    records = np.zeros(np.broadcast(*fields.values()).size, record)
    for name, values in fields.items():
        records[name] = values
    return records
