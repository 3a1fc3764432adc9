"""The fused operations, as kernel launches. None of them reads a value on the host, so all can be captured."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.backends.cuda.kernels import attention, routing, rowwise
from lockstep.workers.backends.cuda.kernels.cache_write import Rotations, rotate_and_store
from lockstep.workers.backends.cuda.kernels.codes import PackedMatrix
from lockstep.workers.backends.cuda.kernels.embedding import embed
from lockstep.workers.backends.cuda.kernels.matmul import Matmuls, Matrix
from lockstep.workers.backends.cuda.kernels.tiling import Chip, Heads, plan_attention
from lockstep.workers.backends.cuda.packing import pack_matrices
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import Step
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.ops import Parameters, QkvBias, attention_dtype, hold_qkv_bias, to_torch
from lockstep.workers.loading.tensors import Weight, dequantize
from lockstep.workers.specs.rope import rotation_tables


class Peers(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor: ...

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor: ...


class CudaOps:
    step: Step
    cache: Tensor
    """[depth, keys and values, blocks, KV heads, block size, head size]: a head's block is one run of memory."""
    cache_scales: Tensor | None
    """In fp8, the same but for the last dimension. See `workers.backends.reference.cache`."""

    def __init__(self, context: RankContext, slots: DeviceSlots, chip: Chip, dtype: torch.dtype) -> None:
        self._context, self._spec, self._shard = context, context.spec, context.shard
        self._slots, self._device, self.dtype = slots, slots.tokens.device, dtype
        spec, shard, group = self._spec, self._shard, context.spec.heads_per_kv_head
        heads = Heads(len(shard.heads), len(shard.kv_heads), spec.head_size, group, shard.heads.start % group)
        # A window that no sequence can outgrow is none, and the kernel is faster without.
        windows = [size if size and size < context.config.max_model_len else None for size in spec.cache.windows]
        distinct = tuple(dict.fromkeys(windows))
        self.plan = plan_attention(heads, dtype.itemsize, chip, context.config.deterministic, distinct)
        self._places = [(group, index, distinct.index(windows[group])) for group, index in spec.cache.places]
        self._attention_dtype = attention_dtype(spec, dtype)
        self.peers: Peers | None = None
        self.weight_bytes = 0
        self.matmuls = Matmuls(chip, context.config.deterministic)
        self.on_load: Callable[[Matrix, bool], None] | None = None
        """Is given each matrix as it arrives, and whether it is a layer's experts."""
        tables, table_of_layer = rotation_tables(spec, context.config.max_model_len)
        on_device = [
            Rotations(torch.from_numpy(table).to(self._device), slots.first_rotation_rows) if table.size else None
            for table in tables
        ]
        self._rotations = [on_device[index] for index in table_of_layer]
        self.allocate_cache(1)

    def allocate_cache(self, num_blocks: int) -> None:
        heads, block_size = self.plan.heads, self._context.config.block_size
        shape = (self._spec.cache.depth, 2, num_blocks, heads.kv, block_size, heads.size)
        fp8 = self._context.config.kv_cache_dtype == "fp8"
        self.cache = torch.empty(shape, dtype=torch.uint8 if fp8 else self._attention_dtype, device=self._device)
        self.cache_scales = torch.empty(shape[:-1], dtype=torch.float32, device=self._device) if fp8 else None

    def load_matrix(self, weight: Weight) -> Matrix:
        matrix: Matrix
        if weight.grid is None:
            matrix = self._load_plain(weight, self.dtype)
        else:
            bias = None if weight.bias is None else to_torch(weight.bias, self._device, self.dtype)
            matrix = pack_matrices([weight.values], [weight.grid], bias, self._device, self.plan.native_fp8)
            self.weight_bytes += matrix.nbytes
        if self.on_load:
            self.on_load(matrix, False)
        return matrix

    def load_norm(self, weight: Weight) -> Parameters:
        return self._load_plain(weight, torch.float32)

    def load_qkv_bias(self, bias: NDArray[np.float32], layer: int) -> QkvBias:
        self.weight_bytes += bias.nbytes
        return hold_qkv_bias(self._context, bias, layer, self._device)

    def load_experts(self, weights: Iterable[Weight]) -> Matrix:
        assert self._spec.mixture is not None
        rest = iter(weights)
        # How codes are packed depends on all the experts' grids, so those are held on the host together.
        read = [first, *rest] if (first := next(rest)).grid else [first]
        grids = [weight.grid for weight in read if weight.grid is not None]
        matrices: Matrix
        if len(grids) == len(read) and len({grid.kind for grid in grids}) == 1:
            codes = [weight.values for weight in read]
            matrices = pack_matrices(codes, grids, None, self._device, self.plan.native_fp8)
            self.weight_bytes += matrices.nbytes
        else:
            shape = (self._spec.mixture.num_experts, *first.values.shape)
            matrices = Parameters(torch.empty(shape, dtype=self.dtype, device=self._device), None)
            for target, weight in zip(matrices.weight, chain(read, rest), strict=True):
                target.copy_(to_torch(dequantize(weight).values, torch.device("cpu"), self.dtype))
            self.weight_bytes += matrices.weight.nbytes
        if self.on_load:
            self.on_load(matrices, True)
        return matrices

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor:
        assert not isinstance(positions, PackedMatrix)
        spec, shard, rows = self._spec, self._shard, self.step.tokens
        table = tokens if isinstance(tokens, PackedMatrix) else tokens.weight
        learned = None if positions is None else positions.weight
        out = torch.empty((len(rows), spec.hidden_size), dtype=self.dtype, device=self._device)
        embed(rows, self._slots.tokens, table, shard.vocab, spec.embedding_scale, learned, shard.positions, out)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Parameters) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, *norm, self._spec.norm_eps, centred=self._spec.norm == "layer")

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._context.watch.advance()
        return self.matmuls.linear(x, matrix)

    def attend(
        self,
        qkv: Tensor,
        layer: int,
        head_norms: tuple[Parameters, Parameters] | None = None,
        bias: QkvBias | None = None,
    ) -> Tensor:
        spec, (group, index, which) = self._spec, self._places[layer]
        cache, table, queries = self.cache[index], self._slots.tables[group], qkv.view(self._attention_dtype)
        cache_scales = None if self.cache_scales is None else self.cache_scales[index]
        rotate_and_store(
            *(qkv, queries, self.step.tokens, table, cache),
            cache_scales=cache_scales,
            rotations=self._rotations[layer],
            bias=bias,
            gains=None if head_norms is None else (head_norms[0].weight, head_norms[1].weight),
            eps=spec.norm_eps,
        )
        return attention.attend(
            *(queries, cache, table, self.step.tiles[which], self.plan),
            cache_scales=cache_scales,
            out_dtype=self.dtype,
            window=self.plan.windows[which],
            soft_cap=spec.score_cap,
            scale=spec.score_scale,
        )

    def activate(self, x: Tensor) -> Tensor:
        return rowwise.activate(x, self._spec.activation, self._spec.gated_mlp)

    def mix_experts(self, x: Tensor, scores: Tensor, mlp_in: Matrix, mlp_out: Matrix) -> Tensor:
        mixture = self._spec.mixture
        assert mixture is not None
        routes = routing.route(scores, mixture.experts_per_token, mixture.renormalized)
        inner = self.activate(self.matmuls.experts(x, mlp_in, routes))
        return routing.mix(self.matmuls.experts(inner, mlp_out, routes), routes)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return rowwise.soft_cap(x, cap)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.peers is None else self.peers.all_reduce(x)

    def gather_vocab(self, x: Tensor) -> Tensor:
        if self.peers is None:
            return x
        return self.peers.gather_columns(x, [len(shard.vocab) for shard in self._context.shards])

    def _load_plain(self, weight: Weight, dtype: torch.dtype) -> Parameters:
        values = to_torch(weight.values, self._device, dtype)
        bias = None if weight.bias is None else to_torch(weight.bias, self._device, dtype)
        self.weight_bytes += values.nbytes + (0 if bias is None else bias.nbytes)
        return Parameters(values, bias)
