"""Weights and the KV cache as the kernels read them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from lockstep.workers.backends.cuda.kernels.fp8_products import load_fp8, suits_fp8_products
from lockstep.workers.backends.cuda.kernels.matmul import Matrix, Parameters
from lockstep.workers.backends.cuda.packing import pack_matrices
from lockstep.workers.ops.attention import Heads, KvPages
from lockstep.workers.ops.cache import CacheFormat, Pages
from lockstep.workers.ops.kv_cache import resized
from lockstep.workers.ops.tensors import to_torch
from lockstep.workers.quantization.params import QuantParams
from lockstep.workers.weights import Array, Weight, dequantize


class DeviceKvCache:
    def __init__(self, heads: Heads, cache_format: CacheFormat, device: torch.device) -> None:
        self.dtype: torch.dtype = getattr(torch, cache_format.dtype)
        fp8, shape = cache_format.encoding == "fp8", (cache_format.depth, 2, 1, heads.kv, cache_format.block_size)
        self.values = torch.empty((*shape, heads.size), dtype=torch.uint8 if fp8 else self.dtype, device=device)
        """[depth, keys and values, blocks, KV heads, block size, head size]: a head's block is one run of memory."""
        self.scales = torch.empty(shape, dtype=torch.float32, device=device) if fp8 else None
        """In fp8, the same but for the last dimension. See `workers.ops.kv_cache`."""

    def allocate(self, num_blocks: int) -> None:
        if self.values.shape[2] != num_blocks:
            for blocks in (0, num_blocks):  # The old memory must go before the new is taken.
                torch.cuda.empty_cache()
                self.values = resized(self.values, blocks)
                self.scales = None if self.scales is None else resized(self.scales, blocks)


@dataclass
class KernelStorage:
    device: torch.device
    dtype: torch.dtype
    native_fp8: bool
    fp8_products: bool
    on_load: Callable[[Matrix, bool], None] = lambda matrix, of_experts: None
    """Is given each matrix as it arrives, and whether it is a layer's experts."""

    def matrix(self, weight: Weight) -> Matrix:
        matrix: Matrix
        bias = None if weight.bias is None else to_torch(weight.bias, self.device, self.dtype)
        if weight.quant is None:
            matrix = Parameters(to_torch(weight.values, self.device, self.dtype), bias)
        else:
            matrix = self._quantized([weight.values], [weight.quant], bias)
        self.on_load(matrix, False)
        return matrix

    def experts(self, weights: Iterable[Weight], count: int) -> Matrix:
        rest = iter(weights)
        # The packing depends on every expert's `QuantParams`, so quantized experts are held on the host together.
        read = [first, *rest] if (first := next(rest)).quant else [first]
        quants = [weight.quant for weight in read if weight.quant is not None]
        matrices: Matrix
        if len(quants) == len(read) and len({quant.kind for quant in quants}) == 1:
            matrices = self._quantized([weight.values for weight in read], quants, None)
        else:
            matrices = Parameters(torch.empty((count, *first.values.shape), dtype=self.dtype, device=self.device), None)
            for target, weight in zip(matrices.weight, chain(read, rest), strict=True):
                target.copy_(to_torch(dequantize(weight).values, torch.device("cpu"), self.dtype))
        self.on_load(matrices, True)
        return matrices

    def floats(self, values: Array) -> Tensor:
        return to_torch(values, self.device, torch.float32)

    def cache(self, pages: Pages, cache_format: CacheFormat) -> DeviceKvCache:
        assert isinstance(pages, KvPages)
        return DeviceKvCache(pages.heads, cache_format, self.device)

    def _quantized(self, qweight: list[Array], quants: list[QuantParams], bias: Tensor | None) -> Matrix:
        alike = len({quant.scales.shape for quant in quants}) == 1
        if self.fp8_products and alike and all(map(suits_fp8_products, quants)):
            return load_fp8(qweight, quants, bias, self.device)
        return pack_matrices(qweight, quants, bias, self.device, self.native_fp8)
