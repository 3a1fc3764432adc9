"""The matmuls that cuBLAS cannot do: on quantized weights, on a layer's experts, and for `--deterministic`.

A program makes one tile of the result, transposed, as the tensor cores of sm_90 want 64 on the left and take as
few as 8 on the right. With few tiles, the inputs are split over several programs, whose parts are added in order.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lockstep.workers.backends.cuda.kernels.fp8 import from_cache
from lockstep.workers.backends.cuda.kernels.fp8_products import Fp8Matrix, round_rows, scaled_mm, suits_scaled_mm
from lockstep.workers.backends.cuda.kernels.jit import ceil_div, dot, jit, jit_varying, power_of_two, run_time_range
from lockstep.workers.backends.cuda.kernels.quantized import (
    PackedMatrix,
    decode,
    decode_in_pairs,
    group_of,
    group_stride,
    load_turn,
    unpack,
)
from lockstep.workers.backends.cuda.kernels.routing import Routes, find_tile
from lockstep.workers.backends.cuda.kernels.tiling import Chip
from lockstep.workers.protocol.tuning import Choices, reaches


class Parameters(NamedTuple):
    """A matrix that is not quantized, or all of a layer's experts in one tensor."""

    weight: Tensor
    bias: Tensor | None

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)


Matrix = Parameters | PackedMatrix | Fp8Matrix
"""Plain weights are [outputs, inputs], or [experts, outputs, inputs]. Each expert has its own row of a bias."""

_SHORTEST_SPLIT = 256
"""Of the inputs."""
_ROW_TILES_TOGETHER = 16
"""Tiles that start one after another, and so find the same weights in the L2 cache."""
_PLAIN_STRIP_BYTES = 128
_VALUES_AT_ONCE = 512


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


_INVARIANT = _Tile(64, 128, warps=8, stages=3)
_WITHOUT_TENSOR_CORES = _Tile(16, 64, warps=4, stages=2)
MOST_NARROW_ROWS = 32
"""In all, or for the average expert."""


@dataclass(frozen=True)
class Matmuls:
    chip: Chip
    invariant: bool
    """Each row has the same bits in any batch, as there is one tile and no split."""
    choices: Choices = field(default_factory=Choices)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Return `x @ weights.T + bias`."""
        if not self.invariant:
            if isinstance(matrix, Parameters):
                return functional.linear(x, *matrix)
            if isinstance(matrix, Fp8Matrix) and self._prefers_scaled_mm(len(x), matrix):
                return scaled_mm(*round_rows(x, matrix.blocks, self.chip.native_fp8), matrix, x.dtype)
            # With many rows, writing the weights out for cuBLAS costs less than decoding them for each tile of rows.
            if isinstance(matrix, PackedMatrix) and reaches(len(x), self.choices.unpack_from_rows):
                return functional.linear(_in_order(x, matrix), unpack(matrix, x.dtype), matrix.bias)
        tile = self._tile(x, len(x))
        return self._launch(x, matrix, tile, ceil_div(len(x), tile.rows), None)

    def linear_to_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        tile = self._tile(x, len(x))
        return self._launch(x, matrix, tile, ceil_div(len(x), tile.rows), None, torch.float32)

    def experts(self, x: Tensor, matrices: Matrix, routes: Routes) -> Tensor:
        """Return a row for each choice of an expert, in the order of `routes.chosen`.

        `x` has a row for each token or for each choice. A choice of none of the rank's leaves its row unwritten.
        """
        (experts, tokens), per_token = routes.members.shape, routes.chosen.shape[1]
        tile = self._tile(x, tokens * per_token // routes.num_experts)
        # The host does not know the counts, so it launches for the most tiles that any counts could need.
        choices = tokens * min(per_token, experts)
        return self._launch(x, matrices, tile, min(choices, choices // tile.rows + experts), routes)

    def _prefers_scaled_mm(self, rows: int, matrix: Fp8Matrix) -> bool:
        chosen = reaches(rows, self.choices.scaled_mm_from_rows)
        return chosen and (matrix.blocks == 1 or self.choices.scaled_mm_takes_blocks) and suits_scaled_mm(rows, matrix)

    def _tile(self, x: Tensor, rows: int) -> _Tile:
        if x.itemsize == 4:
            return _WITHOUT_TENSOR_CORES
        if self.invariant:
            return _INVARIANT
        return _Tile(*(self.choices.wide_tile if rows > MOST_NARROW_ROWS else self.choices.narrow_tile))

    def _launch(
        self,
        x: Tensor,
        matrix: Matrix,
        tile: _Tile,
        row_tiles: int,
        routes: Routes | None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        x, arguments = _in_order(x, matrix), arguments_of(matrix)
        rows, outputs = len(x) if routes is None else routes.chosen.numel(), arguments["outputs"]
        column_tiles, together = ceil_div(outputs, tile.columns), min(row_tiles, _ROW_TILES_TOGETHER)
        busy_tiles = row_tiles if routes is None else _usual_row_tiles(routes, tile)
        filling = self.choices.matmul_programs * self.chip.multiprocessors // (busy_tiles * column_tiles)
        splits = 1 if self.invariant else max(1, min(filling, x.shape[1] // _SHORTEST_SPLIT))
        out = x.new_empty((rows, outputs), dtype=dtype)
        parts = x.new_empty((splits, rows, outputs) if splits > 1 else 1, dtype=torch.float32)
        members, counts, wanted = (
            (None, None, None) if routes is None else (routes.members, routes.counts, routes.wanted)
        )
        x_scales = None
        if isinstance(matrix, Fp8Matrix):
            x, x_scales = round_rows(x, matrix.blocks, self.chip.native_fp8, wanted if len(x) == rows else None)
            if not self.chip.native_fp8:  # Triton's interpreter takes them as bytes.
                x, arguments["weights"] = x.view(torch.uint8), matrix.weight.view(torch.uint8)
        _linear[together * splits, column_tiles, ceil_div(row_tiles, together)](
            *(x, x_scales, matrix.bias, out, parts, members, counts, rows, splits),
            **arguments,
            tokens=0 if members is None else members.shape[1],
            choices_per_row=rows // len(x),
            EXPERTS=0 if counts is None else len(counts),
            PADDED_EXPERTS=0 if counts is None else power_of_two(len(counts)),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            add_parts(parts, out, wanted)
        return out


def _usual_row_tiles(routes: Routes, tile: _Tile) -> int:
    """Count the most tiles that the rank's experts need if they get just their share of the choices."""
    experts = len(routes.counts)
    choices = ceil_div(routes.chosen.numel() * experts, routes.num_experts)
    return min(choices, choices // tile.rows + experts)


def add_parts(parts: Tensor, out: Tensor, wanted: Tensor | None = None) -> None:
    """See `Routes.wanted`."""
    _add_parts[(ceil_div(out.numel(), _VALUES_AT_ONCE),)](
        parts, out, wanted, out.numel(), out.shape[-1], len(parts), AT_ONCE=_VALUES_AT_ONCE
    )


def _in_order(x: Tensor, matrix: Matrix) -> Tensor:
    return x.index_select(1, matrix.order) if isinstance(matrix, PackedMatrix) and matrix.order is not None else x


def arguments_of(matrix: Matrix) -> dict[str, Any]:
    """Return what the kernel is told of a matrix."""
    if isinstance(matrix, PackedMatrix):
        return matrix.arguments | {"WHOLE_TURNS": matrix.strips_per_group % 2 == matrix.skipped_strips % 2 == 0}
    weights = matrix.weight
    plain = {
        "weights": weights,
        "outputs": weights.shape[-2],
        "inputs": weights.shape[-1],
        "STRIP": _PLAIN_STRIP_BYTES // weights.itemsize,
        "BITS": 8 * weights.itemsize,
        **dict.fromkeys(("scales", "zeros", "global_scales", "groups", "KIND")),
        **dict.fromkeys(("group_count", "skipped_strips", "NATIVE_FP8", "STRIPS_PER_GROUP", "WHOLE_TURNS"), 0),
    }
    if isinstance(matrix, Parameters):
        return plain
    return plain | {"scales": matrix.scales, "group_count": matrix.blocks, "STRIPS_PER_GROUP": int(matrix.blocks > 1)}


@jit_varying("row_count", "splits", "group_count", "skipped_strips", "tokens", "choices_per_row")
def _linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    row_count: tl.tensor,
    splits: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    groups: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    group_count: tl.tensor,
    skipped_strips: tl.tensor,
    tokens: tl.tensor,
    choices_per_row: tl.tensor,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    STRIP: tl.constexpr,
    STRIPS_PER_GROUP: tl.constexpr,
    WHOLE_TURNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    together = tl.num_programs(0) // splits
    split, row_tile = tl.program_id(0) // together, tl.program_id(2) * together + tl.program_id(0) % together
    if members is None:
        first_row, stop_row = row_tile * ROWS, row_count
    else:
        expert, first_row, stop_row = find_tile(counts, row_tile, EXPERTS, PADDED_EXPERTS, ROWS)
    if first_row >= stop_row:
        return
    STRIPS: tl.constexpr = 2 if BITS == 4 else 1
    PACKED: tl.constexpr = scales is not None and x_scales is None
    turns = tl.cdiv(inputs, STRIPS * STRIP)
    rows = first_row + tl.arange(0, ROWS)[None, :]
    in_rows = rows < stop_row
    if members is not None:
        rows = tl.load(members + expert * tokens + rows, in_rows, 0)
        if PACKED:
            weights += expert * outputs * turns * STRIP
            scales += expert * group_count * group_stride(outputs)
        else:
            weights += expert * outputs * inputs
        if x_scales is not None:
            scales += expert * group_count * outputs
        if zeros is not None:
            zeros += expert * group_count * group_stride(outputs)
        if groups is not None:
            groups += expert * inputs
        if global_scales is not None:
            global_scales += expert * outputs
        if bias is not None:
            bias += expert * outputs
    sources = x + (rows // choices_per_row).to(tl.int64) * inputs
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    in_columns = columns < outputs
    if x_scales is not None:
        x_scales += rows // choices_per_row

    # Each strip of a turn has its own sum: from sm_100 on, Triton miscompiles a loop that adds two products to one.
    total, second_total = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    for turn in run_time_range(turns * split // splits, turns * (split + 1) // splits):
        if PACKED:
            packed = load_turn(weights, turn, columns, outputs, STRIP)
        for half in tl.static_range(STRIPS):
            strip = turn * STRIPS + half
            depth = strip * STRIP + tl.arange(0, STRIP)
            right = tl.load(sources + depth[:, None], in_rows & (depth[:, None] < inputs), 0.0)
            if not PACKED:
                at = columns.to(tl.int64) * inputs + depth[None, :]
                left = tl.load(weights + at, in_columns & (depth[None, :] < inputs), 0.0)
            else:
                # Given the same strip twice, Triton loads the scales once.
                like = turn * STRIPS if WHOLE_TURNS else strip
                group = group_of(groups, like, depth[None, :], inputs, group_count, skipped_strips, STRIPS_PER_GROUP)
                if BITS == 4 and groups is None and right.dtype.primitive_bitwidth == 16:
                    left = decode_in_pairs(
                        packed, half, scales, zeros, group, columns, outputs, KIND, NATIVE_FP8, right.dtype
                    )
                else:
                    left = decode(packed, half, scales, zeros, group, columns, outputs, BITS, KIND, NATIVE_FP8)
            if x_scales is not None:
                # The tensor cores add FP8 products up in fewer bits than float32 has, so each turn starts from zero.
                product = dot(_as_numbers(left), _as_numbers(right), input_precision="ieee")
                if STRIPS_PER_GROUP:
                    product *= tl.load(scales + turn * outputs + columns, in_columns, 0.0)
                    product *= tl.load(x_scales + turn * (row_count // choices_per_row), in_rows, 0.0)
                total += product
            elif half == 0:
                total = dot(left.to(right.dtype), right, total, input_precision="ieee")
            else:
                second_total = dot(left.to(right.dtype), right, second_total, input_precision="ieee")

    if STRIPS == 2:
        total += second_total
    if x_scales is not None and not STRIPS_PER_GROUP:
        total *= tl.load(scales + columns, in_columns, 0.0) * tl.load(x_scales, in_rows, 0.0)
    if global_scales is not None:
        total *= tl.load(global_scales + columns, in_columns, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < tl.where(split == 0, outputs, 0), 0.0).to(tl.float32)
    if splits > 1:
        tl.store(parts + (split * row_count + rows).to(tl.int64) * outputs + columns, total, in_rows & in_columns)
    else:
        tl.store(out + rows.to(tl.int64) * outputs + columns, total, in_rows & in_columns)


@jit
def _as_numbers(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.uint8:
        x = from_cache(x, tl.float16, False)
    return x


@jit_varying("size", "width", "splits")
def _add_parts(
    parts: tl.tensor,
    out: tl.tensor,
    wanted: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """There are parts only where there are few tiles, so all offsets are small."""
    at = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[None, :]
    inside = at < size
    if wanted is not None:
        inside &= tl.load(wanted + at // width, inside, -1) >= 0
    total = tl.zeros([8, AT_ONCE], tl.float32)
    for first in run_time_range(0, splits, 8):
        split = first + tl.arange(0, 8)[:, None]
        total += tl.load(parts + split * size + at, (split < splits) & inside, 0.0)
    tl.store(out + at, tl.sum(total, 0, keep_dims=True), inside)
