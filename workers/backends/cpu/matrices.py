"""A rank's matrices: how they are stored, and the kernel calls that multiply by them or look their rows up.

Where the host multiplies pairs of 16-bit integers, which doubles its rate, products are in fixed point unless
`--dtype float32` is asked for: rows and unquantized weights are then rounded about as finely as float16 would.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.buffers import ActivationPool, Activations
from lockstep.workers.backends.cpu.kernels import amx_matmul, by_head, experts, matmul
from lockstep.workers.backends.cpu.native.amx import enable_amx
from lockstep.workers.backends.cpu.native.formats import FORMATS, LAYOUT_WORDS, LINES, SEGMENTS
from lockstep.workers.backends.cpu.native.host import CONVERTS_FLOAT16, MULTIPLIES_PAIRS, VECTOR_UNIT
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.backends.cpu.native.vectors import LANES
from lockstep.workers.backends.cpu.packing import PackedMatrix, aligned_zeros, join_experts, pack_matrix
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.errors import ModelError
from lockstep.workers.ops.experts import Routing
from lockstep.workers.weights import BFLOAT16, Array, Weight

_BLOCK_BYTES = 320 * 1024
"""How much of the input is kept in the second-level cache while every panel passes over it."""
_LEAST_AMX_INPUTS = 64
"""In a segment, on average. With fewer, scaling the sums costs more than AMX saves."""
_CACHE_LINE = 64
_FLOAT16_MAX = np.finfo(np.float16).max


class Matrices:
    def __init__(self, context: RankContext, pool: ActivationPool) -> None:
        self._context, self._pool = context, pool
        self.paths: set[str] = set()
        """How the loaded matrices are multiplied, in words."""
        self._scratch: dict[str, Array] = {}
        self._in_order = np.zeros(0, np.int32)
        self._following = np.zeros(LAYOUT_WORDS, np.int64)
        """Where the last matmul is told what to prefetch, once the next one is recorded."""

    def load(self, weight: Weight) -> PackedMatrix:
        self._context.watch.advance()
        name = self._format(weight)
        matrix = pack_matrix(weight, name, self._allows_fixed_point and name != "fp8", self._context.memory)
        path = f"16-bit integers on {VECTOR_UNIT}" if matrix.fixed_point else f"float32 on {VECTOR_UNIT}"
        self.paths.add(path + f", and on AMX from {matmul.LEAST_AMX_ROWS} rows" * self._suits_amx(matrix))
        return matrix

    def load_experts(self, weights: Iterable[Weight]) -> PackedMatrix:
        matrices = [self.load(weight) for weight in weights]
        if len(names := {matrix.format for matrix in matrices}) > 1:
            raise ModelError(
                f"the experts of one layer are stored as {' and '.join(sorted(names))}, and the cpu back end needs "
                "them alike: use a checkpoint that quantizes all of a layer's experts or none"
            )
        return join_experts(matrices)

    def look_up(
        self, program: Program, matrix: PackedMatrix, ids: NDArray[np.int32], held: range, out: Activations, add: bool
    ) -> None:
        """Write the row of each of `ids` to `out`, or `add` it. The matrix has the rows `held`; others are zero."""
        table = (held.start, len(held), matrix.panels[0], matrix.layouts)
        program.add(matmul.embed, out.count, ids, *table, add, out.data, out.stride)

    def linear(self, program: Program, x: Activations, matrix: PackedMatrix) -> Activations:
        return self._multiply(program, x, self._first_rows(len(x.data)), x.count, matrix)

    def linear_by_head(self, program: Program, x: Activations, matrices: PackedMatrix) -> Activations:
        heads = len(matrices.panels)
        sources, ends = self._borrow("heads", (len(x.data) * heads,), np.int32), np.zeros(heads, np.int64)
        program.add(by_head.list_heads, x.count, heads, x.width // heads, x.stride, ends, sources)
        y = self._multiply(program, replace(x, data=x.data.reshape(-1, 1)), sources, ends, matrices)
        out = self._pool.like(x, heads * y.width)
        program.add(by_head.join_heads, x.count, heads, y.width, y.data, y.stride, out.data, out.stride)
        return out

    def mix_experts(
        self,
        program: Program,
        x: Activations,
        scores: Activations,
        routing: Routing,
        adjustments: NDArray[np.float32],
        mlp: tuple[PackedMatrix, Callable[[Activations], Activations], PackedMatrix],
    ) -> Activations:
        """Sort the rows' choices by expert, so that one matmul reads each chosen expert once for all its rows."""
        mlp_in, activate, mlp_out = mlp
        held, per_row, most = routing.held, routing.experts_per_token, len(x.data) * routing.experts_per_token
        choices, sources, places = self._borrow("choices", (3, most), np.int32)
        probabilities, ends = self._borrow("shares", (most,), np.float32), self._borrow("ends", (len(held),), np.int64)
        how = (np.array([routing], experts.ROUTING), adjustments)
        merits = self._borrow("merits", (self._context.threads, 2, routing.num_experts), np.float32)
        program.add(experts.choose, x.count, scores.data, scores.stride, *how, merits, choices, probabilities)
        program.add(experts.group, x.count, held.start, len(held), per_row, choices, ends, sources, places)
        hidden = activate(self._multiply(program, x, sources, ends, mlp_in))
        y = self._multiply(program, hidden, self._first_rows(most), ends, mlp_out)
        out = self._pool.like(x, y.width)
        program.add(experts.combine, x.count, per_row, places, probabilities, y.width, y.stride, y.data, out.data)
        return out

    def _multiply(
        self,
        program: Program,
        x: Activations,
        sources: NDArray[np.int32],
        ends: NDArray[np.int64],
        matrix: PackedMatrix,
    ) -> Activations:
        most, form, layouts = len(sources), FORMATS[matrix.format], matrix.layouts
        dtype = np.dtype(np.int16 if matrix.fixed_point else np.float32)
        cache_lines = -(-(int(layouts[:, LINES].max()) * form.per_word + LANES) * dtype.itemsize // _CACHE_LINE)
        row_bytes = (cache_lines | 1) * _CACHE_LINE  # An odd count spreads the rows over the cache's sets.
        rows = self._borrow("rows", (most + 2, row_bytes // dtype.itemsize), dtype)
        scales = self._borrow("scales", (2 * int(layouts[:, SEGMENTS].max()), most + LANES), np.float32)
        staged, stack = (rows, rows.shape[1], scales, scales.shape[1]), (ends, len(ends), layouts, layouts.shape[1])
        reordered = self._borrow("reordered", (self._context.threads, x.stride), np.float32)
        program.add(
            matmul.stage,
            *(*stack, sources, x.data, x.stride, matrix.orders, matrix.orders.shape[1], reordered),
            *(form.per_word, matrix.fixed_point, *staged),
        )
        self._following[:] = layouts[0, :LAYOUT_WORDS]
        self._following = layouts[0, :LAYOUT_WORDS].copy()
        out, cuts = self._pool.take(most, matrix.outputs, ends[-1:]), (_BLOCK_BYTES // row_bytes + 1, form.tile_rows)
        block_rows = min(most, sum(cuts))  # A block is rounded up to whole tiles.
        words = amx_matmul.scratch_words(block_rows, layouts, form.per_word) if self._suits_amx(matrix) else 0
        amx = (form.per_word, self._borrow("amx", (self._context.threads, words), np.int32), words)
        target = (out.stride, out.data, 0, np.zeros(1, np.int64))
        program.add(matmul.matmul, *stack, matrix.panels[0], self._following, *cuts, *staged, *amx, *target)
        return out

    def _suits_amx(self, matrix: PackedMatrix) -> bool:
        segments = int(matrix.layouts[:, SEGMENTS].max())
        return matrix.fixed_point and matrix.inputs >= max(1, _LEAST_AMX_INPUTS * segments) and enable_amx()

    def _borrow(self, use: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return memory that every call for the same `use` shares, so that it stays in the cache."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if use not in self._scratch or len(self._scratch[use]) < size:
            self._scratch[use] = aligned_zeros((size,), np.uint8)
        borrowed: Array = self._scratch[use][:size].view(dtype).reshape(shape)
        return borrowed

    def _first_rows(self, count: int) -> NDArray[np.int32]:
        if len(self._in_order) < count:
            self._in_order = np.arange(count, dtype=np.int32)
        return self._in_order[:count]

    @property
    def _allows_fixed_point(self) -> bool:
        return MULTIPLIES_PAIRS and self._context.config.dtype != "float32"

    def _format(self, weight: Weight) -> str:
        """In floating point, 16-bit weights stay as they are, and float32 ones lose least as float16."""
        if weight.quant is not None:
            return weight.quant.kind
        if self._allows_fixed_point:
            return "int16"
        values, wanted = weight.values, self._context.config.dtype
        if values.itemsize == 2:
            stored = "bfloat16" if values.dtype == BFLOAT16 else "float16"
        else:
            stored = "float16" if wanted == "auto" else wanted
        return "float32" if stored == "float16" and not (CONVERTS_FLOAT16 and _fits_float16(values)) else stored


def _fits_float16(values: Array) -> bool:
    return values.itemsize == 2 or values.size == 0 or bool(max(values.max(), -values.min()) <= _FLOAT16_MAX)
