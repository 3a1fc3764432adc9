"""Sizing the KV cache: the steps that take the most memory, and the sum that follows from running them."""

import numpy as np
import torch
from torch import Tensor

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import LOGIT_ROW, Batch, LogitRows
from lockstep.workers.planning.room import gpu_room_bytes
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission


def kv_room_bytes(context: RankContext, *, used: int, free: int, total: int) -> int:
    return gpu_room_bytes(context.config, context.group_size, used=used, free=free, total=total)


def largest_steps(config: WorkerConfig) -> list[tuple[Batch, LogitRows]]:
    """Return the step with the most tokens and the one with the most sequences. Every row is scored."""
    sequences = min(config.max_num_seqs, config.max_num_batched_tokens)
    tokens = min(config.max_num_batched_tokens, sequences * config.max_model_len)
    longest = np.diff([*range(0, tokens, config.max_model_len), tokens]).astype(np.int32)
    steps = []
    for counts in (longest, np.ones(sequences, np.int32)):
        batch = Batch.of(np.arange(len(counts), dtype=np.int32), np.zeros_like(counts), counts)
        rows = np.zeros(len(batch.positions), LOGIT_ROW)
        rows["row"], rows["scored"] = np.arange(len(rows)), True
        steps.append((batch, rows))
    return steps


def costliest_admission(vocab_size: int) -> Admission:
    """For slot 0, which those steps' rows name. Its sampling takes the most memory."""
    sampling = SamplingParams(top_k=vocab_size - 1, top_p=0.5, repetition_penalty=2.0)
    return Admission(0, np.zeros(1, np.int32), 1, sampling, None)


class AbsentPeers:
    """Takes a collective's place in the rehearsal: it allocates as much, and talks to nobody."""

    def __init__(self, context: RankContext) -> None:
        self._world_size = context.placement.world_size
        self._gathers_to_reduce = context.config.deterministic

    def all_reduce(self, x: Tensor) -> Tensor:
        return torch.stack([x] * self._world_size)[0] if self._gathers_to_reduce else x

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        parts = torch.stack([torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))] * self._world_size)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)
