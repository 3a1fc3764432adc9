"""The fused operations, each as the plainest PyTorch that means the same."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workers.backends.host_slots import HostSlots
from workers.backends.interface import RankContext
from workers.batch import Batch
from workers.collectives.distributed import DistributedCollective
from workers.loading.tensors import BFLOAT16, Array, Weight
from workers.models.rope import rotation_table


class Parameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def to_torch(array: Array, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy a weight to `device`."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(np.array(array.view(np.int16), order="C")).view(torch.bfloat16).to(device, dtype)
    return torch.from_numpy(np.array(array, order="C")).to(device, dtype)


class ReferenceOps:
    batch: Batch
    cache: Tensor
    """[layers, keys and values, blocks x block size, KV heads, head size]."""

    def __init__(self, context: RankContext, slots: HostSlots, device: torch.device, dtype: torch.dtype) -> None:
        self._context, self._spec, self._shard = context, context.spec, context.shard
        self._slots, self._device, self._dtype = slots, device, dtype
        self.collective: DistributedCollective | None = None
        self.weight_bytes = 0
        self._rotations = None
        if self._spec.rope_frequencies is not None:
            table = rotation_table(self._spec.rope_frequencies, context.config.max_model_len)
            self._rotations = torch.from_numpy(table).to(device)

    def load_matrix(self, weight: Weight) -> Parameters:
        values = to_torch(weight.values, self._device, self._dtype)
        bias = None if weight.bias is None else to_torch(weight.bias, self._device, self._dtype)
        self.weight_bytes += values.nbytes + (0 if bias is None else bias.nbytes)
        return Parameters(values, bias)

    load_norm = load_matrix

    def embed(self, tokens: Parameters, positions: Parameters | None) -> Tensor:
        ids = self._slots.tokens[self.batch.token_slots, self.batch.positions]
        x = self._look_up(tokens.weight, ids, self._shard.vocab)
        if positions is not None:
            x += self._look_up(positions.weight, self.batch.positions, self._shard.positions)
        return x

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Parameters) -> tuple[Tensor, Tensor]:
        residual = x if residual is None else x + residual
        if self._spec.norm == "rms":
            return functional.rms_norm(residual, x.shape[1:], norm.weight, self._spec.norm_eps), residual
        return functional.layer_norm(residual, x.shape[1:], *norm, self._spec.norm_eps), residual

    def linear(self, x: Tensor, matrix: Parameters) -> Tensor:
        self._context.watch.advance()
        return functional.linear(x, *matrix)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        heads, kv_heads = len(self._shard.heads), len(self._shard.kv_heads)
        queries, keys, values = qkv.view(len(qkv), -1, self._spec.head_size).split([heads, kv_heads, kv_heads], 1)
        queries, keys = self._rotate(queries), self._rotate(keys)
        key_cache, value_cache = self.cache[layer]
        kv_head_of = list(self._shard.kv_head_of)
        outputs, first = [], 0
        for slot, start, count in zip(self.batch.slots, self.batch.starts, self.batch.counts.tolist(), strict=True):
            rows = slice(first, first + count)
            places = self._cache_places(slot, start + count)
            key_cache[places[start:]] = self._to_cache(keys[rows])
            value_cache[places[start:]] = self._to_cache(values[rows])
            visible = torch.ones(count, len(places), dtype=torch.bool, device=self._device).tril(int(start))
            attended = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1)[None],
                key_cache[places].to(qkv.dtype)[:, kv_head_of].transpose(0, 1)[None],
                value_cache[places].to(qkv.dtype)[:, kv_head_of].transpose(0, 1)[None],
                visible,
            )
            outputs.append(attended[0].transpose(0, 1).reshape(count, -1))
            first += count
        return torch.cat(outputs)

    def activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1) if self._spec.gated_mlp else (x, 1)
        if self._spec.activation == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.collective is None else self.collective.all_reduce(x)

    def gather_vocab(self, x: Tensor) -> Tensor:
        if self.collective is None:
            return x
        return self.collective.gather_columns(x, [len(shard.vocab) for shard in self._context.shards])

    def _look_up(self, table: Tensor, ids: Array, held: range) -> Tensor:
        rows = torch.tensor(ids - held.start, device=self._device)
        mine = (rows >= 0) & (rows < len(held))
        x = table.new_zeros(len(rows), table.shape[1])
        x[mine] = table[rows[mine]]
        return x

    def _rotate(self, x: Tensor) -> Tensor:
        if self._rotations is None:
            return x
        cos, sin = self._rotations[torch.tensor(self.batch.positions, device=self._device), None].chunk(2, dim=2)
        low, high = x.float().chunk(2, dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(x.dtype)

    def _to_cache(self, x: Tensor) -> Tensor:
        if self.cache.dtype == x.dtype:
            return x
        largest = torch.finfo(self.cache.dtype).max
        return x.clamp(-largest, largest).to(self.cache.dtype)

    def _cache_places(self, slot: int, length: int) -> Tensor:
        block_size = self._context.config.block_size
        indexes, offsets = np.divmod(np.arange(length), block_size)
        blocks = self._slots.tables.array[0, slot, indexes].astype(np.int64)
        return torch.from_numpy(blocks * block_size + offsets).to(self._device)
