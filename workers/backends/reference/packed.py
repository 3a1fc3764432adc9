"""A quantized matrix that stays packed, and is decoded each time that it is used."""

import numpy as np
import torch
from torch import Tensor

from lockstep.workers.loading.tensors import Array
from lockstep.workers.quantization.params import FP8_VALUES, QuantParams


class PackedCodes:
    def __init__(self, codes: Array, grid: QuantParams, device: torch.device) -> None:
        def held(array: Array) -> Tensor:
            return torch.from_numpy(np.array(array, order="C")).to(device)

        self._kind, self._midpoint = grid.kind, grid.midpoint
        if grid.kind == "int4":
            even = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
            codes = even[:, ::2] | even[:, 1::2] << 4
        self._codes, self._scales, self._groups = held(codes), held(grid.scales), held(grid.groups)
        self._zeros = None if grid.zeros is None else held(grid.zeros)
        self._fp8_values = held(FP8_VALUES) if grid.kind == "fp8" else None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._codes, self._scales, self._zeros, self._groups) if part is not None)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """Return those rows in float32."""
        codes = self._codes[rows]
        if self._kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, : len(self._groups)]
        values = codes.float() if self._fp8_values is None else self._fp8_values[codes.int()]
        values -= self._midpoint if self._zeros is None else self._zeros[rows][:, self._groups]
        return values * self._scales[rows][:, self._groups]
