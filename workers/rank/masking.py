"""Which tokens each row may sample: those of its grammar, less the end tokens before `min_tokens`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.batch import LogitRows, Masks
from lockstep.workers.protocol.steps import Admission


class Masking:
    def __init__(self, slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._earliest_end = np.zeros(slots, np.int32)
        """The first position at which each slot may sample an end token."""
        self._without_ends: dict[int, NDArray[np.uint32]] = {}

    def admit(self, admission: Admission) -> None:
        sampling, slot = admission.sampling, admission.slot
        self._earliest_end[slot] = 0
        self._without_ends.pop(slot, None)
        if sampling.min_tokens and sampling.end_tokens:
            allowed = np.arange(-(-self._vocab_size // 32) * 32) < self._vocab_size
            allowed[sampling.end_tokens] = False
            self._earliest_end[slot] = admission.prompt_len + sampling.min_tokens
            self._without_ends[slot] = np.packbits(allowed, bitorder="little").view(np.uint32)

    def apply(self, rows: LogitRows, rows_per_sequence: list[int], grammar_masks: Mapping[int, bytes]) -> Masks | None:
        """Return the step's masks, and point `rows` at them. A sequence with a grammar samples in its last row."""
        if not grammar_masks and not self._without_ends:
            return None
        last_rows = (np.cumsum(rows_per_sequence) - 1).tolist()
        masks = {last_rows[index]: np.frombuffer(mask, np.uint32) for index, mask in grammar_masks.items()}
        too_early = (rows["position"] < self._earliest_end[rows["slot"]]) & (rows["scored"] == 0)
        for row in np.flatnonzero(too_early).tolist():
            allowed = self._without_ends[rows["slot"][row]]
            if (both := masks.get(row, allowed) & allowed).any():
                masks[row] = both
        if not masks:
            return None
        rows["masked"][list(masks)] = np.arange(1, len(masks) + 1)
        return np.stack(list(masks.values()))
