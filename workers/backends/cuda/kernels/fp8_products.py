"""FP8 weights in the form that the tensor cores multiply, and the rounding of activations to match.

Activations get a scale for each token, or for each 128 of a token's values where the weights have such blocks.
A scale is a power of two, which costs a floating-point type no precision.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.fp8 import scale_of, to_cache
from lockstep.workers.backends.cuda.kernels.jit import ceil_div, jit_varying, power_of_two
from lockstep.workers.quantization.params import QuantParams
from lockstep.workers.weights import Array

BLOCK = 128
_ALIGNMENT = 16


class Fp8Matrix(NamedTuple):
    weight: Tensor
    """[matrices, outputs, inputs], e4m3."""
    scales: Tensor
    """[matrices, blocks, outputs]. There is one block, or one for each `BLOCK` inputs."""
    bias: Tensor | None

    @property
    def inputs(self) -> int:
        return self.weight.shape[2]

    @property
    def blocks(self) -> int:
        return self.scales.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self if tensor is not None)


def suits_fp8_products(quant: QuantParams) -> bool:
    """A shard whose edge cuts a block does not."""
    regular = not quant.groups.any() or np.array_equal(quant.groups, np.arange(len(quant.groups)) // BLOCK)
    return quant.kind == "fp8" and regular


def load_fp8(
    qweight: Sequence[Array], quants: Sequence[QuantParams], bias: Tensor | None, device: torch.device
) -> Fp8Matrix:
    weight = torch.empty((len(qweight), *qweight[0].shape), dtype=torch.uint8, device=device)
    for source, target in zip(qweight, weight, strict=True):
        target.copy_(torch.from_numpy(np.array(source)))
    scales = torch.from_numpy(np.ascontiguousarray([quant.scales.T for quant in quants])).to(device)
    return Fp8Matrix(weight.view(torch.float8_e4m3fn), scales, bias)


def round_rows(x: Tensor, blocks: int, native_fp8: bool, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `x` in e4m3, and its scales as [blocks, rows]. A row that is not finite gets scales that are not.

    A row whose entry in `wanted` is negative is neither read nor written.
    """
    rows, width = x.shape
    rounded, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty((blocks, rows), dtype=torch.float32)
    size = BLOCK if blocks > 1 else power_of_two(width)
    _round_rows[(rows,)](
        *(x, rounded, scales, wanted, rows),
        WIDTH=width,
        BLOCKS=power_of_two(blocks),
        SIZE=size,
        NATIVE_FP8=native_fp8,
        num_warps=min(16, ceil_div(power_of_two(width), 512)),
    )
    return rounded.view(torch.float8_e4m3fn), scales


def suits_scaled_mm(rows: int, matrix: Fp8Matrix) -> bool:
    aligned = all(size % _ALIGNMENT == 0 for size in matrix.weight.shape[1:])
    return aligned and (matrix.blocks == 1 or (rows % 4 == 0 and matrix.inputs % BLOCK == 0 and matrix.bias is None))


def scaled_mm(x: Tensor, x_scales: Tensor, matrix: Fp8Matrix, dtype: torch.dtype) -> Tensor:
    """By cuBLAS or CUTLASS. Torch tells the kind of scaling by the scales' shapes and strides."""
    weight, scales, by_rows = matrix.weight[0], matrix.scales[0], matrix.blocks == 1
    x_scales = x_scales.view(-1, 1) if by_rows else x_scales.T
    return torch._scaled_mm(x, weight.T, x_scales, scales, matrix.bias, out_dtype=dtype, use_fast_accum=by_rows)


@jit_varying("rows")
def _round_rows(
    x: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    SIZE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)[:, None]
    if wanted is not None:  # noqa: SIM102 (the outer test is settled as it compiles)
        if tl.load(wanted + row) < 0:
            return
    columns = blocks * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = scale_of(values)
    values *= tl.div_rn(1.0, scale)
    codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if NATIVE_FP8 else to_cache(values, rounded)
    tl.store(rounded + row * WIDTH + columns, codes, columns < WIDTH)
    tl.store(scales + blocks * rows + row, scale, blocks * SIZE < WIDTH)
