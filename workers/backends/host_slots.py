"""Each slot's tokens, sampling parameters and block tables, for back ends that read them from host memory."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import Batch
from lockstep.workers.layers.rope import first_rotation_row
from lockstep.workers.ops.operation import StepState
from lockstep.workers.protocol.block_tables import BlockTables, blocks_for
from lockstep.workers.protocol.sampling import GREEDY_BELOW, MAX_LOGIT_BIASES
from lockstep.workers.protocol.steps import Admission

SLOT_PARAMS = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy.
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("prompt_len", np.int32),
        ("bias_count", np.int32),
        ("bias_ids", np.int32, MAX_LOGIT_BIASES),
        ("bias_values", np.float32, MAX_LOGIT_BIASES),
    ]
)


def write_params(record: np.void, admission: Admission) -> None:
    """Fill one `SLOT_PARAMS` record."""
    sampling, bias = admission.sampling, admission.sampling.logit_bias or {}
    record["temperature"] = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0
    for name in ("top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"):
        record[name] = getattr(sampling, name)
    record["prompt_len"] = admission.prompt_len
    record["bias_count"] = len(bias)
    record["bias_ids"][: len(bias)] = list(bias)
    record["bias_values"][: len(bias)] = list(bias.values())


class HostSlots:
    """The part of `Backend` that keeps the slots."""

    def __init__(self, context: RankContext) -> None:
        config = context.config
        self.tokens = np.zeros((config.max_num_seqs, config.max_model_len), np.int32)
        self.params = np.zeros(config.max_num_seqs, SLOT_PARAMS)
        self.tables = BlockTables(context.spec.cache.tables, config.max_num_seqs, context.table_width)
        self.first_rotation_rows = np.zeros(config.max_num_seqs, np.int32)
        self._rope_switch, self._block_size = context.rope_switch, config.block_size

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, indexes: NDArray[np.int64]) -> NDArray[np.int64]:
        return indexes

    def admit(self, admission: Admission) -> None:
        self.tokens[admission.slot, : len(admission.tokens)] = admission.tokens
        write_params(self.params[admission.slot], admission)
        self.first_rotation_rows[admission.slot] = first_rotation_row(self._rope_switch, len(admission.tokens))
        self.tables.clear(admission.slot)

    def write_tokens(self, slot: int, position: int, tokens: NDArray[np.int32]) -> None:
        self.tokens[slot, position : position + len(tokens)] = tokens

    def put_tokens(self, tokens: NDArray[np.int32]) -> None:
        known = self.tokens.data  # See `BatchBuffers.fill`.
        for slot, position, token in tokens.tolist():
            known[slot, position] = token

    def step_state(self, batch: Batch, device: Any = "cpu") -> StepState:
        """Return what definitions read. Only the batch's own part is taken, as a GPU needs a copy of it."""
        import torch

        slots, length = batch.slots, int((batch.starts + batch.counts).max())
        width = blocks_for(length, self._block_size)
        arrays = self.tokens[slots, :length], self.tables.array[:, slots, :width], self.first_rotation_rows[slots]
        tokens, tables, first_rows = (torch.from_numpy(array).to(device) for array in arrays)
        return StepState(replace(batch, slots=np.arange(len(batch.slots), dtype=np.int32)), tokens, tables, first_rows)

    def chores(self) -> Iterable[None]:
        return ()

    def edit_tables(self, edits: NDArray[np.int32]) -> None:
        self.tables.edit(edits)

    def digest_tables(self, slots: NDArray[np.int32], width: int) -> int:
        return self.tables.digest(slots, width)
