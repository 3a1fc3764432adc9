"""The fused operations, each as the plainest PyTorch that means the same."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.cache import KvCache
from lockstep.workers.backends.reference.packed import PackedCodes
from lockstep.workers.batch import Batch
from lockstep.workers.collectives.distributed import DistributedCollective
from lockstep.workers.loading.tensors import BFLOAT16, Array, Weight
from lockstep.workers.planning.precision import attention_dtype_name
from lockstep.workers.specs.key_bias import check_fp8_cache, steady_share
from lockstep.workers.specs.model import Activation, ModelSpec
from lockstep.workers.specs.rope import rotation_tables

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
}


class Parameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class PackedParameters(NamedTuple):
    weight: PackedCodes
    bias: Tensor | None


class QkvBias(NamedTuple):
    values: Tensor
    key_offset: Tensor
    """[KV heads, head size]: what is taken off each rotated key."""


Matrix = Parameters | PackedParameters


def to_torch(array: Array, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy a weight to `device`."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(np.array(array.view(np.int16), order="C")).view(torch.bfloat16).to(device, dtype)
    return torch.from_numpy(np.array(array, order="C")).to(device, dtype)


def attention_dtype(spec: ModelSpec, compute_dtype: torch.dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, attention_dtype_name(spec, str(compute_dtype).removeprefix("torch.")))
    return dtype


def hold_qkv_bias(context: RankContext, bias: NDArray[np.float32], layer: int, device: torch.device) -> QkvBias:
    spec, shard, config = context.spec, context.shard, context.config
    if config.kv_cache_dtype == "fp8":
        check_fp8_cache(spec, shard, bias, layer, config.max_model_len)
    of_keys = bias.reshape(-1, spec.head_size)[len(shard.heads) :][: len(shard.kv_heads)]
    return QkvBias(*(to_torch(each, device, torch.float32) for each in (bias, of_keys * steady_share(spec))))


class ReferenceOps:
    batch: Batch

    def __init__(self, context: RankContext, slots: HostSlots, device: torch.device, dtype: torch.dtype) -> None:
        self._context, self._spec, self._shard = context, context.spec, context.shard
        self._slots, self._device, self._dtype = slots, device, dtype
        self.collective: DistributedCollective | None = None
        self.weight_bytes = 0
        tables, table_of_layer = rotation_tables(self._spec, context.config.max_model_len)
        on_device = [torch.from_numpy(table).to(device) for table in tables]
        self._rotations = [on_device[index] for index in table_of_layer]
        self._attention_dtype = attention_dtype(self._spec, dtype)
        self.allocate_cache(0)

    def allocate_cache(self, num_blocks: int) -> None:
        self._cache = KvCache(self._context, num_blocks, self._device, self._attention_dtype)

    def load_matrix(self, weight: Weight) -> Matrix:
        if weight.grid is None:
            return self._load(weight, self._dtype)
        codes = PackedCodes(weight.values, weight.grid, self._device)
        self.weight_bytes += codes.nbytes
        return PackedParameters(codes, None if weight.bias is None else self._hold(weight.bias, self._dtype))

    def load_norm(self, weight: Weight) -> Parameters:
        return self._load(weight, torch.float32)

    def load_qkv_bias(self, bias: NDArray[np.float32], layer: int) -> QkvBias:
        self.weight_bytes += bias.nbytes
        return hold_qkv_bias(self._context, bias, layer, self._device)

    def load_experts(self, weights: Iterable[Weight]) -> list[Matrix]:
        return [self.load_matrix(weight) for weight in weights]

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Tensor:
        ids = self._slots.tokens[self.batch.token_slots, self.batch.positions]
        x = self._look_up(tokens.weight, ids, self._shard.vocab) * self._spec.embedding_scale
        if positions is not None:
            x += self._look_up(positions.weight, self.batch.positions, self._shard.positions)
        return x

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Parameters) -> tuple[Tensor, Tensor]:
        residual = x if residual is None else x + residual
        return self._norm(residual, norm), residual

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._context.watch.advance()
        return functional.linear(x, matrix.weight[:].to(x.dtype), matrix.bias)

    def attend(
        self,
        qkv: Tensor,
        layer: int,
        head_norms: tuple[Parameters, Parameters] | None = None,
        bias: QkvBias | None = None,
    ) -> Tensor:
        heads, kv_heads = len(self._shard.heads), len(self._shard.kv_heads)
        exact = qkv.float() if bias is None else qkv.float() + bias.values
        queries, keys, values = exact.view(len(qkv), -1, self._spec.head_size).split([heads, kv_heads, kv_heads], 1)
        if head_norms is not None:
            queries, keys = self._norm(queries, head_norms[0]), self._norm(keys, head_norms[1])
        queries, keys = self._rotate(queries, layer).to(self._attention_dtype), self._rotate(keys, layer)
        if bias is not None:
            keys -= bias.key_offset
        group, index = self._spec.cache.places[layer]
        window = self._spec.window(layer) or self._context.config.max_model_len
        outputs, first = [], 0
        runs = zip(self.batch.slots.tolist(), self.batch.starts.tolist(), self.batch.counts.tolist(), strict=True)
        for slot, start, count in runs:
            rows, seen = slice(first, first + count), np.arange(max(0, start - window + 1), start + count)
            places = self._cache_places(group, slot, seen)
            self._cache.write(index, places[-count:], keys[rows], values[rows])
            distances = torch.from_numpy(seen[-count:, None] - seen).to(self._device)
            visible = (distances >= 0) & (distances < window)
            outputs.append(self._attention(queries[rows], *self._cache.read(index, places), visible))
            first += count
        return torch.cat(outputs).to(qkv.dtype)

    def activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1) if self._spec.gated_mlp else (x, 1)
        return _ACTIVATIONS[self._spec.activation](gate) * up

    def mix_experts(self, x: Tensor, scores: Tensor, mlp_in: list[Matrix], mlp_out: list[Matrix]) -> Tensor:
        mixture = self._spec.mixture
        assert mixture is not None
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : mixture.experts_per_token]
        shares = scores.float().softmax(1).gather(1, chosen)
        if mixture.renormalized:
            shares /= shares.sum(1, keepdim=True)
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == expert)
            output = self.linear(self.activate(self.linear(x[rows], mlp_in[expert])), mlp_out[expert])
            mixed[rows] += shares[rows, places, None] * output
        return mixed.to(x.dtype)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (cap * torch.tanh(x.float() / cap)).to(x.dtype)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.collective is None else self.collective.all_reduce(x)

    def gather_vocab(self, x: Tensor) -> Tensor:
        if self.collective is None:
            return x
        return self.collective.gather_columns(x, [len(shard.vocab) for shard in self._context.shards])

    def _load(self, weight: Weight, dtype: torch.dtype) -> Parameters:
        bias = None if weight.bias is None else self._hold(weight.bias, dtype)
        return Parameters(self._hold(weight.values, dtype), bias)

    def _hold(self, array: Array, dtype: torch.dtype) -> Tensor:
        tensor = to_torch(array, self._device, dtype)
        self.weight_bytes += tensor.nbytes
        return tensor

    def _norm(self, x: Tensor, norm: Parameters) -> Tensor:
        shape, weight, eps = x.shape[-1:], norm.weight.float(), self._spec.norm_eps
        if self._spec.norm == "rms":
            return functional.rms_norm(x.float(), shape, weight, eps).to(x.dtype)
        bias = None if norm.bias is None else norm.bias.float()
        return functional.layer_norm(x.float(), shape, weight, bias, eps).to(x.dtype)

    def _look_up(self, table: Tensor | PackedCodes, ids: Array, held: range) -> Tensor:
        rows = torch.tensor(ids - held.start, device=self._device)
        mine = (rows >= 0) & (rows < len(held))
        x = torch.zeros(len(rows), self._spec.hidden_size, dtype=self._dtype, device=self._device)
        x[mine] = table[rows[mine]].to(self._dtype)
        return x

    def _rotate(self, x: Tensor, layer: int) -> Tensor:
        table = self._rotations[layer]
        pairs, rows = (
            table.shape[1] // 2,
            self._slots.first_rotation_rows[self.batch.token_slots] + self.batch.positions,
        )
        cos, sin = table[torch.tensor(rows, device=self._device), None].tensor_split(2, dim=2)
        low, high, rest = x.tensor_split([pairs, 2 * pairs], dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Attend for one sequence. The first three are [tokens, heads, head size]; `visible` is [queries, keys]."""
        kv_head_of, spec = list(self._shard.kv_head_of), self._spec
        queries = queries.transpose(0, 1)[None]
        keys, values = (x[:, kv_head_of].transpose(0, 1)[None] for x in (keys, values))
        if spec.score_cap is None:
            attended = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=spec.score_scale)
        else:
            scores = self.soft_cap(queries.float() @ keys.float().mT * spec.score_scale, spec.score_cap)
            attended = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(values.dtype) @ values
        return attended[0].transpose(0, 1).flatten(1)

    def _cache_places(self, group: int, slot: int, positions: Array) -> Tensor:
        block_size = self._context.config.block_size
        indexes, offsets = np.divmod(positions, block_size)
        blocks = self._slots.tables.array[group, slot, indexes].astype(np.int64)
        return torch.from_numpy(blocks * block_size + offsets).to(self._device)
