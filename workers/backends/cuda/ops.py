"""The fused operations, as kernel launches. None of them reads a value on the host, so all can be captured."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from workers.backends.cuda.kernels import attention, rowwise
from workers.backends.cuda.kernels.cache_write import rotate_and_store
from workers.backends.cuda.kernels.matmul import invariant_linear
from workers.backends.cuda.kernels.tiling import Chip, Heads, plan_attention
from workers.backends.cuda.slots import DeviceSlots
from workers.backends.cuda.step import Step
from workers.backends.interface import RankContext
from workers.backends.reference.ops import Parameters, to_torch
from workers.loading.tensors import Weight
from workers.models.rope import rotation_table


class Peers(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor: ...

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor: ...


class CudaOps:
    step: Step
    cache: Tensor
    """[depth, keys and values, blocks, KV heads, block size, head size]: a head's block is one run of memory."""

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
        self.cache_dtype = torch.uint8 if context.config.kv_cache_dtype == "fp8" else dtype
        self.peers: Peers | None = None
        self.weight_bytes = 0
        self._rotations = None
        if spec.rope_frequencies is not None:
            table = rotation_table(spec.rope_frequencies, context.config.max_model_len)
            self._rotations = torch.from_numpy(table).to(self._device)
        self.allocate_cache(1)

    def allocate_cache(self, num_blocks: int) -> None:
        heads, block_size = self.plan.heads, self._context.config.block_size
        shape = (self._spec.cache.depth, 2, num_blocks, heads.kv, block_size, heads.size)
        self.cache = torch.empty(shape, dtype=self.cache_dtype, device=self._device)

    def load_matrix(self, weight: Weight) -> Parameters:
        values = to_torch(weight.values, self._device, self.dtype)
        bias = None if weight.bias is None else to_torch(weight.bias, self._device, self.dtype)
        self.weight_bytes += values.nbytes + (0 if bias is None else bias.nbytes)
        return Parameters(values, bias)

    load_norm = load_matrix

    def embed(self, tokens: Parameters, positions: Parameters | None) -> Tensor:
        learned, shard = None if positions is None else positions.weight, self._shard
        return rowwise.embed(self.step.tokens, self._slots.tokens, tokens.weight, shard.vocab, learned, shard.positions)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Parameters) -> tuple[Tensor, Tensor]:
        residual = torch.zeros_like(x) if residual is None else residual
        return rowwise.add_norm(x, residual, *norm, self._spec.norm_eps, centred=self._spec.norm == "layer")

    def linear(self, x: Tensor, matrix: Parameters) -> Tensor:
        self._context.watch.advance()
        if self._context.config.deterministic:
            return invariant_linear(x, *matrix)
        return functional.linear(x, *matrix)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        group, index, window = self._places[layer]
        cache, table = self.cache[index], self._slots.tables[group]
        rotate_and_store(qkv, self.step.tokens, self._rotations, cache, table)
        return attention.attend(qkv, cache, table, self.step.tiles[window], self.plan, window=self.plan.windows[window])

    def activate(self, x: Tensor) -> Tensor:
        return rowwise.activate(x, self._spec.activation, self._spec.gated_mlp)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.peers is None else self.peers.all_reduce(x)

    def gather_vocab(self, x: Tensor) -> Tensor:
        if self.peers is None:
            return x
        return self.peers.gather_columns(x, [len(shard.vocab) for shard in self._context.shards])
