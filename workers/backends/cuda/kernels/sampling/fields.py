"""Where the kernels find a row's fields, and those of its slot's parameters."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import jit
from lockstep.workers.backends.cuda.kernels.records import word_of, words_in
from lockstep.workers.backends.host_slots import SLOT_PARAMS
from lockstep.workers.batch import LOGIT_ROW, SAMPLE

ROW_WORDS, PARAM_WORDS, SAMPLE_WORDS = (tl.constexpr(words_in(record)) for record in (LOGIT_ROW, SLOT_PARAMS, SAMPLE))
SLOT, POSITION, SCORED, KEY, MASKED, LOGPROBS = (
    word_of(LOGIT_ROW, name) for name in ("slot", "position", "scored", "key", "masked", "logprobs")
)
TEMPERATURE, TOP_K, TOP_P, MIN_P = (word_of(SLOT_PARAMS, name) for name in ("temperature", "top_k", "top_p", "min_p"))
TOKEN = word_of(SAMPLE, "token")


class Rows(NamedTuple):
    """Records on the device, as int32 words."""

    rows: Tensor
    """Of `LOGIT_ROW`."""
    params: Tensor
    """Of `SLOT_PARAMS`, by slot."""
    ids: Tensor
    """[slots, positions]."""
    masks: Tensor
    """`Masks`, which are read only for rows that name one."""


@jit
def find_row(rows: tl.tensor, slot_params: tl.tensor) -> tl.tuple:
    """Return the record of this program's row, and that of its slot's parameters."""
    row = rows + tl.program_id(0) * ROW_WORDS
    return row, slot_params + tl.load(row + SLOT).to(tl.int64) * PARAM_WORDS
