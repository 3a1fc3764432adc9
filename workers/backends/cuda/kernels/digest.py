"""Digesting the block tables where attention reads them, and voiding a step whose digest is wrong.

The digest is that of `workers.protocol.block_tables`. Products of int64 wrap as those of uint64 do.
"""

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import jit_varying, run_time_range

_AT_ONCE = 1024


def check_tables(
    tables: Tensor, multipliers: tuple[Tensor, Tensor], claim: Tensor, width: int, step: Tensor, found: Tensor
) -> None:
    """Write to `found` the digest of some slots' tables. If it is not as claimed, make all of `step` padding.

    `claim` is the digest and then the slots. `multipliers` are those by slot and those by index.
    """
    groups, slots, table_width = tables.shape
    terms = torch.empty((groups, len(claim) - 1), dtype=torch.int64, device=tables.device)
    _digest_rows[len(claim) - 1, groups](
        tables, *multipliers, claim, terms, width, SLOTS=slots, TABLE_WIDTH=table_width, AT_ONCE=_AT_ONCE
    )
    _gate[(1,)](terms, terms.numel(), claim, found, step, step.numel(), AT_ONCE=_AT_ONCE)


@jit_varying("width")
def _digest_rows(
    tables: tl.tensor,
    by_slot: tl.tensor,
    by_index: tl.tensor,
    claim: tl.tensor,
    terms: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    sequence, group = tl.program_id(0), tl.program_id(1)
    row = group * SLOTS + tl.load(claim + 1 + sequence)
    total = tl.zeros([AT_ONCE], tl.int64)
    for first in run_time_range(0, width, AT_ONCE):
        index = first + tl.arange(0, AT_ONCE)
        blocks = tl.load(tables + row * TABLE_WIDTH + index, index < width, 0)
        total += blocks.to(tl.int64) * tl.load(by_index + index, index < width, 0)
    tl.store(terms + group * tl.num_programs(0) + sequence, tl.sum(total * tl.load(by_slot + row)))


@jit_varying("term_count", "step_words")
def _gate(
    terms: tl.tensor,
    term_count: tl.tensor,
    claim: tl.tensor,
    found: tl.tensor,
    step: tl.tensor,
    step_words: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    lanes = tl.arange(0, AT_ONCE)
    total = tl.zeros([AT_ONCE], tl.int64)
    for first in run_time_range(0, term_count, AT_ONCE):
        total += tl.load(terms + first + lanes, first + lanes < term_count, 0)
    digest = tl.sum(total)
    tl.store(found, digest)
    if digest != tl.load(claim):
        for first in run_time_range(0, step_words, AT_ONCE):
            tl.store(step + first + lanes, 0, first + lanes < step_words)
