"""A rank's matrices: how they are stored, and the kernel calls that multiply by them or look their rows up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.backends.cpu.arena import Arena
from workers.backends.cpu.buffers import ActivationPool, Activations
from workers.backends.cpu.kernels import matmul
from workers.backends.cpu.native.host import CONVERTS_FLOAT16
from workers.backends.cpu.native.program import Program
from workers.backends.cpu.packing import PackedMatrix, pack_matrix
from workers.backends.interface import RankContext
from workers.loading.tensors import DTYPES, Array, Weight


class Matrices:
    def __init__(self, context: RankContext, pool: ActivationPool) -> None:
        self._context, self._pool = context, pool
        self._arena, self.weight_bytes = Arena(), 0
        self._last_matmul = 0, np.zeros(3, np.int64)
        """Its matrix's address, and where it is told what to prefetch once the next one is recorded."""

    def load(self, weight: Weight) -> PackedMatrix:
        self._context.watch.advance()
        matrix = pack_matrix(weight, self._storage(weight.values), self._arena)
        self.weight_bytes += matrix.panels.nbytes + matrix.bias.nbytes
        return matrix

    def look_up(
        self, program: Program, matrix: PackedMatrix, ids: NDArray[np.int32], held: range, out: Activations, add: bool
    ) -> None:
        """Write the row of each of `ids` to `out`, or `add` it. The matrix has the rows `held`; others are zero."""
        table = (held.start, len(held), matrix.panels, matrix.interleaved, out.width)
        program.add(matmul.embed, out.count, ids, *table, add, out.data, out.stride)

    def linear(self, program: Program, x: Activations, matrix: PackedMatrix) -> Activations:
        out, panels = self._pool.like(x, matrix.outputs), matrix.panels
        address, following = self._last_matmul
        following[:] = panels.ctypes.data - address, len(panels), panels.strides[0]
        self._last_matmul = panels.ctypes.data, np.zeros(3, np.int64)
        weights = (panels, len(panels), x.width, panels.itemsize, matrix.bias, self._last_matmul[1])
        program.add(matmul.matmul, x.count, x.data, x.stride, *weights, out.data, out.stride)
        return out

    def _storage(self, values: Array) -> np.dtype[Any]:
        """16-bit weights stay as they are, since widening is exact. float32 ones lose least as float16."""
        wanted = self._context.config.dtype
        stored = values.dtype if values.itemsize == 2 else DTYPES["float16" if wanted == "auto" else wanted]
        return DTYPES["float32"] if stored == np.float16 and not CONVERTS_FLOAT16 else stored
