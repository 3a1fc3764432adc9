"""Compiling the kernels without the weights, so that it can go on while they load."""

import numpy as np
import torch
from torch import Tensor

from workers.backends.cuda.kernels.logprobs import report_logprobs
from workers.backends.cuda.kernels.records import words_in
from workers.backends.cuda.kernels.sampler import sample
from workers.backends.cuda.ops import CudaOps
from workers.backends.cuda.slots import DeviceSlots
from workers.backends.cuda.step import Layout
from workers.backends.interface import RankContext
from workers.backends.reference.ops import Parameters
from workers.batch import LOGIT_ROW, PICK


def launch_kernels(context: RankContext, ops: CudaOps, slots: DeviceSlots) -> None:
    """Launch each on one row of padding, in the shard's sizes and types."""
    spec, heads = context.spec, ops.plan.heads

    def zeros(*shape: int, dtype: torch.dtype = ops.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=slots.tokens.device)

    layout = Layout.of_decodes(1, ops.plan)._replace(prefills=1)
    words = zeros(sum(layout.sizes), dtype=torch.int32)
    ops.step = layout.view(words)
    slots.claim_digest(np.zeros(1, np.int32), 1)
    slots.guard(words)

    table, gain = Parameters(zeros(1, spec.hidden_size), None), zeros(spec.hidden_size)
    x = ops.embed(table, table if spec.rope_frequencies is None else None)
    ops.add_norm(x, None, Parameters(gain, gain if "final_norm" in spec.biased else None))
    ops.attend(zeros(1, (heads.queries + 2 * heads.kv) * heads.size), 0)
    ops.activate(zeros(1, len(context.shard.mlp) * (2 if spec.gated_mlp else 1)))

    logits = zeros(1, spec.vocab_size)
    rows, picks = (zeros(1, words_in(record), dtype=torch.int32) for record in (LOGIT_ROW, PICK))
    sample(logits, rows, slots.params, slots.tokens, picks, zeros(1, dtype=torch.int32))
    report_logprobs(logits, rows, picks)
