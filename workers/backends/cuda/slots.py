"""Each slot's tokens, sampling parameters and block tables, kept on the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.digest import check_tables
from lockstep.workers.backends.cuda.kernels.records import words_in
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.backends.host_slots import SLOT_PARAMS, write_params
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.layers.rope import first_rotation_row
from lockstep.workers.protocol.block_tables import NULL_BLOCK, DigestedTables, index_multipliers, slot_multipliers
from lockstep.workers.protocol.steps import Admission


class DeviceSlots:
    """Every change is queued behind the steps already launched, so none of them sees it.

    The host cannot read the device's tables without waiting for those steps. So it answers for a copy of its
    own, and the device holds the real tables to that same digest before the step's first kernel.
    """

    def __init__(self, context: RankContext, device: torch.device, uploader: Uploader) -> None:
        groups, slots, width = context.spec.cache.tables, context.config.max_num_seqs, context.table_width
        self._uploader = uploader
        self.tokens = torch.zeros((slots, context.config.max_model_len), dtype=torch.int32, device=device)
        self.params = torch.zeros((slots, words_in(SLOT_PARAMS)), dtype=torch.int32, device=device)
        self.host_params = np.zeros(slots, SLOT_PARAMS)
        self.tables = torch.full((groups, slots, width), NULL_BLOCK, dtype=torch.int32, device=device)
        self._rope_switch = switch = context.rope_switch
        shifts = switch is not None or bool(context.spec.vision and context.spec.vision.rope_axes)
        self.first_rotation_rows = torch.zeros(slots, dtype=torch.int32, device=device) if shifts else None
        self.found_digest = torch.zeros(1, dtype=torch.int64, device=device)
        """Of `tables`, as of the last `guard`."""
        self.claimed_digest = 0
        self._copy = DigestedTables(groups, slots, width)
        self._multipliers = (
            torch.from_numpy(slot_multipliers(groups, slots).view(np.int64)).to(device),
            torch.from_numpy(index_multipliers(width).view(np.int64)).to(device),
        )
        self._claim_buffer = torch.empty(1 + slots, dtype=torch.int64, device=device)
        self._claim, self._claimed_width = np.zeros(1, np.uint64), 0

    def clear_tables(self) -> None:
        self._copy.clear(slice(None))
        self.tables.fill_(NULL_BLOCK)

    def admit(self, admission: Admission) -> None:
        slot = admission.slot
        write_params(self.host_params[slot], admission)
        self._uploader.send(self.host_params[slot : slot + 1], self.params[slot])
        self._uploader.send(admission.tokens.astype(np.int32, copy=False), self.tokens[slot])
        if self.first_rotation_rows is not None:
            self.first_rotation_rows[slot].fill_(first_rotation_row(self._rope_switch, len(admission.tokens)))
        self._copy.clear(slot)
        self.tables[:, slot].fill_(NULL_BLOCK)

    def write_tokens(self, slot: int, position: int, tokens: NDArray[np.int32]) -> None:
        self._uploader.send(tokens.astype(np.int32, copy=False), self.tokens[slot, position:])

    def put_tokens(self, tokens: NDArray[np.int32]) -> None:
        slots, positions, values = tokens.T.astype(np.int64)
        sent = self._uploader.upload(np.stack([slots * self.tokens.shape[1] + positions, values]), torch.int64)
        self.tokens.view(-1).scatter_(0, sent[0], sent[1].int())

    def edit_tables(self, edits: NDArray[np.int32]) -> None:
        if not len(edits):
            return
        # The device writes in no order, so an entry that is edited twice is sent once, with its last value.
        sent = self._uploader.upload(self._copy.apply(edits), torch.int64)
        self.tables.view(-1).scatter_(0, sent[:, 0], sent[:, 1].int())

    def claim_digest(self, slots: NDArray[np.int32], width: int) -> int:
        """Return the digest that the next `guard` will demand of the device's tables."""
        self.claimed_digest, self._claimed_width = self._copy.digest(slots, width), width
        self._claim = np.empty(1 + len(slots), np.uint64)
        self._claim[0], self._claim[1:] = self.claimed_digest, slots
        return self.claimed_digest

    def guard(self, step_words: Tensor) -> None:
        """Queue the check, which turns the step into padding if the tables are not as claimed."""
        claim = self._uploader.send(self._claim, self._claim_buffer)
        check_tables(self.tables, self._multipliers, claim, self._claimed_width, step_words, self.found_digest)
