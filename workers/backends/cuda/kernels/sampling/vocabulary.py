"""Logits as the sampling kernels see them: each rank has a slice of the vocabulary, and a program takes a chunk of it.

A kernel reduces its chunk to a few words, and only those go to the other ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.jit import ceil_div, jit, power_of_two

_NO_ID = tl.constexpr(2**31 - 1)
_LARGEST_CHUNK, _SMALLEST_CHUNK = 2048, 32


class LogitSlice(NamedTuple):
    values: Tensor
    """[rows, width]."""
    first_id: int


@dataclass(frozen=True)
class Logits:
    slices: list[LogitSlice]
    """Those that this process has. A rank has its own, and a check has all."""
    widths: list[int]
    """Of every rank's slice."""
    gather_columns: Callable[[Tensor, list[int]], Tensor] = lambda x, widths: x
    """Puts every process's columns side by side, given each rank's width."""

    @classmethod
    def split(cls, whole: Tensor, widths: list[int]) -> "Logits":
        parts = enumerate(whole.split(widths, dim=1))
        return cls([LogitSlice(part.contiguous(), sum(widths[:rank])) for rank, part in parts], widths)

    @property
    def rows(self) -> int:
        return len(self.slices[0].values)

    @property
    def chunk_size(self) -> int:
        return min(max(power_of_two(max(self.widths)), _SMALLEST_CHUNK), _LARGEST_CHUNK)

    @property
    def chunks(self) -> int:
        """Every rank has as many as the widest, so that all send the same number of words."""
        return ceil_div(max(self.widths), self.chunk_size)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return [rows, *shape]."""
        return self.slices[0].values.new_empty((self.rows, *shape), dtype=dtype)

    def exchange(self, results: Sequence[Tensor]) -> Tensor:
        """Given [rows, n, ...] for each of `slices`, return [rows, ranks x n, ...]."""
        own = results[0] if len(results) == 1 else torch.cat(list(results), dim=1)
        gathered = self.gather_columns(own.flatten(1), [results[0][0].numel()] * len(self.widths))
        return gathered.view(self.rows, -1, *own.shape[2:])

    def whole(self) -> Tensor:
        return self.gather_columns(torch.cat([part.values for part in self.slices], dim=1), self.widths)


@jit
def load_chunk(values: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """Return this program's values in float32, with minus infinity past the slice's end, and their columns."""
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(values + tl.program_id(0).to(tl.int64) * width + columns, columns < width, float("-inf"))
    return x.to(tl.float32), columns


@jit
def chunk_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@jit
def best_of(values: tl.tensor, ids: tl.tensor) -> tl.tuple:
    """Return the highest value, and the lowest id that has it."""
    highest = tl.max(values)
    return highest, tl.min(tl.where(values == highest, ids, _NO_ID))


@jit
def load_float(words: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """Read floats from a record of int32 words. Those outside `mask` are 0."""
    return tl.load(words, mask, None if mask is None else 0).to(tl.float32, bitcast=True)


@jit
def store_float(words: tl.tensor, values: tl.tensor, mask: tl.tensor = None) -> None:
    tl.store(words, values.to(tl.int32, bitcast=True), mask)
