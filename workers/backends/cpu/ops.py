"""The fused operations for CPUs. They compute nothing: each adds its kernels to the program being recorded."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.backends.cpu.buffers import ActivationPool, Activations, BatchBuffers
from workers.backends.cpu.collectives import Exchange
from workers.backends.cpu.kernels import attention, cache_write, rowwise
from workers.backends.cpu.matrices import Matrices
from workers.backends.cpu.native.host import CONVERTS_FLOAT16
from workers.backends.cpu.native.program import Program
from workers.backends.cpu.packing import PackedMatrix, aligned_zeros, pack_vector
from workers.backends.interface import RankContext
from workers.loading.tensors import Weight
from workers.models.rope import rotation_table


class PackedNorm(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]


class CpuOps:
    """Arithmetic is always float32. `--dtype` decides only how weights and the KV cache are stored."""

    program: Program
    exchange: Exchange | None = None

    def __init__(self, context: RankContext, tables: NDArray[np.int32]) -> None:
        self._context, self._spec, self._shard = context, context.spec, context.shard
        config, spec = context.config, context.spec
        self._tables = tables
        self.batch = BatchBuffers(config.max_num_batched_tokens, config.max_num_seqs)
        self.pool = ActivationPool()
        self.matrices, self._norm_bytes = Matrices(context, self.pool), 0
        self.cache_dtype = np.dtype(np.uint16 if config.dtype != "float32" and CONVERTS_FLOAT16 else np.float32)
        self.cache = aligned_zeros((0,), self.cache_dtype)
        self._rotations = rotation_table(spec.rope_frequencies or (), config.max_model_len)
        self._first_heads = np.searchsorted(self._shard.kv_head_of, np.arange(len(self._shard.kv_heads) + 1))
        self._scratch = aligned_zeros((context.threads, *attention.scratch_shape(spec.head_size)), np.float32)
        self._lists = aligned_zeros((context.threads, attention.LIST_WORDS), np.int64)
        self._claims = aligned_zeros((1,), np.int64)

    @property
    def weight_bytes(self) -> int:
        return self.matrices.weight_bytes + self._norm_bytes

    def allocate_cache(self, num_blocks: int) -> None:
        block_values = len(self._shard.kv_heads) * self._spec.head_size * self._context.config.block_size
        shape = (self._spec.cache.depth, 2, num_blocks, block_values)
        if self.cache.shape != shape:
            self.cache = aligned_zeros(shape, self.cache_dtype)

    def load_matrix(self, weight: Weight) -> PackedMatrix:
        return self.matrices.load(weight)

    def load_norm(self, weight: Weight) -> PackedNorm:
        norm = PackedNorm(*(pack_vector(values, self._spec.hidden_size) for values in weight[:2]))
        self._norm_bytes += norm.weight.nbytes + norm.bias.nbytes
        return norm

    def embed(self, tokens: PackedMatrix, positions: PackedMatrix | None) -> Activations:
        batch = self.batch
        out = self.pool.take(len(batch.ids), self._spec.hidden_size, batch.token_count)
        self.matrices.look_up(self.program, tokens, batch.ids, self._shard.vocab, out, add=False)
        if positions is not None:
            self.matrices.look_up(self.program, positions, batch.positions, self._shard.positions, out, add=True)
        return out

    def add_norm(
        self, x: Activations, residual: Activations | None, norm: PackedNorm
    ) -> tuple[Activations, Activations]:
        total = residual or self.pool.like(x, x.width)
        how = (residual is not None, self._spec.norm == "layer", self._spec.norm_eps)
        self.program.add(rowwise.add_norm, x.count, x.width, x.stride, x.data, total.data, *how, *norm)
        return x, total

    def linear(self, x: Activations, matrix: PackedMatrix) -> Activations:
        return self.matrices.linear(self.program, x, matrix)

    def attend(self, qkv: Activations, layer: int) -> Activations:
        batch, spec, heads = self.batch, self._spec, len(self._shard.heads)
        kv_heads, (group, index) = len(self._shard.kv_heads), spec.cache.places[layer]
        if spec.rope_frequencies is not None:
            rotations = (batch.positions, self._rotations, self._rotations.shape[1] // 2)
            self.program.add(
                cache_write.rotate, qkv.count, *rotations, heads + kv_heads, spec.head_size, qkv.data, qkv.stride
            )
        config = self._context.config
        sizes = (heads, kv_heads, spec.head_size, config.block_size, self._tables.shape[2])
        window = min(spec.cache.windows[group] or config.max_model_len, config.max_model_len)
        record = np.array([(*sizes, window, spec.head_size**-0.5, 0)], attention.LAYER)
        paged, source = (self._tables[group], record), (*self.cache[index], qkv.data, qkv.stride)
        self.program.add(
            cache_write.write_cache, qkv.count, batch.token_slots, batch.positions, *paged, *source, self._claims
        )
        out = self.pool.like(qkv, heads * spec.head_size)
        self.program.add(
            attention.attend,
            *(batch.sequence_count, batch.runs, *paged, self._first_heads, *source, out.data, out.stride),
            *(self._scratch, *self._scratch.shape[1:], self._lists, self._claims),
        )
        return out

    def activate(self, x: Activations) -> Activations:
        out = self.pool.like(x, len(self._shard.mlp))
        kind = (self._spec.activation == "gelu_tanh", self._spec.gated_mlp)
        self.program.add(rowwise.activate, x.count, out.width, *kind, x.data, x.stride, out.data, out.stride)
        return out

    def all_reduce(self, x: Activations) -> Activations:
        if self.exchange is not None:
            self.exchange.all_reduce(self.program, x)
        return x

    def gather_vocab(self, x: Activations) -> Activations:
        if self.exchange is None:
            return x
        out = self.pool.like(x, self._spec.vocab_size)
        self.exchange.gather_columns(self.program, x, [len(shard.vocab) for shard in self._context.shards], out)
        return out
