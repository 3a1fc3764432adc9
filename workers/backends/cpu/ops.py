"""The fused operations for CPUs. They compute nothing: each adds its kernels to the program being recorded."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.buffers import ActivationPool, Activations, BatchBuffers
from lockstep.workers.backends.cpu.collectives import Exchange, Terms
from lockstep.workers.backends.cpu.kernels import elementwise, rowwise
from lockstep.workers.backends.cpu.matrices import Matrices
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.backends.cpu.packing import PackedMatrix, pack_vector
from lockstep.workers.backends.cpu.paged_attention import PagedAttention
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.loading.tensors import Array, Weight


class PackedNorm(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]


class CpuOps:
    """Activations are always float32. `--dtype` decides how the KV cache is stored, and see `matrices`."""

    program: Program
    exchange: Exchange | None = None

    def __init__(self, context: RankContext, slots: HostSlots) -> None:
        self._context, self._spec, self._shard = context, context.spec, context.shard
        self.batch = BatchBuffers(context.config.max_num_batched_tokens, context.config.max_num_seqs)
        self.pool = ActivationPool()
        self.matrices, self._norm_bytes = Matrices(context, self.pool), 0
        self.attention = PagedAttention(context, slots, self.batch)

    @property
    def weight_bytes(self) -> int:
        return self.matrices.weight_bytes + self._norm_bytes

    @property
    def cache(self) -> Array:
        return self.attention.cache

    def allocate_cache(self, num_blocks: int) -> None:
        self.attention.allocate(num_blocks)

    def load_matrix(self, weight: Weight) -> PackedMatrix:
        return self.matrices.load(weight)

    def load_experts(self, weights: Iterable[Weight]) -> PackedMatrix:
        return self.matrices.load_experts(weights)

    def load_norm(self, weight: Weight) -> PackedNorm:
        norm = PackedNorm(*(pack_vector(values, len(weight.values)) for values in weight[:2]))
        self._norm_bytes += norm.weight.nbytes + norm.bias.nbytes
        return norm

    def load_qkv_bias(self, bias: NDArray[np.float32], layer: int) -> NDArray[np.float32]:
        """The cache is in float32 for such a model, so the keys keep all of their bias."""
        packed = pack_vector(bias, len(bias))
        self._norm_bytes += packed.nbytes
        return packed

    def embed(self, tokens: PackedMatrix, positions: PackedMatrix | None) -> Activations:
        batch = self.batch
        out = self.pool.take(len(batch.ids), self._spec.hidden_size, batch.token_count)
        self.matrices.look_up(self.program, tokens, batch.ids, self._shard.vocab, out, add=False)
        if self._spec.embedding_scale != 1:
            self.program.add(elementwise.scale, out.count, out.stride, out.data, float(self._spec.embedding_scale))
        if positions is not None:
            self.matrices.look_up(self.program, positions, batch.positions, self._shard.positions, out, add=True)
        return out

    def add(self, x: Activations, y: Activations) -> Activations:
        self.program.add(elementwise.add, x.count, x.stride, x.data, y.data)
        return x

    def add_norm(
        self, x: Activations, residual: Activations | None, norm: PackedNorm
    ) -> tuple[Activations, Activations]:
        total = residual or self.pool.like(x, x.width)
        how = (residual is not None, self._spec.norm == "layer", self._spec.norm_eps)
        terms = Terms(x.data) if self.exchange is None else self.exchange.terms(self.program, x)
        self.program.add(rowwise.add_norm, x.count, x.width, x.stride, *terms, x.data, total.data, *how, *norm)
        return x, total

    def linear(self, x: Activations, matrix: PackedMatrix) -> Activations:
        return self.matrices.linear(self.program, x, matrix)

    def attend(
        self,
        qkv: Activations,
        layer: int,
        head_norms: tuple[PackedNorm, PackedNorm] | None = None,
        bias: NDArray[np.float32] | None = None,
    ) -> Activations:
        if bias is not None:
            self.program.add(elementwise.add_bias, qkv.count, qkv.width, qkv.stride, qkv.data, bias)
        if head_norms is not None:
            self.attention.norm_heads(self.program, qkv, *(norm.weight for norm in head_norms))
        out = self.pool.like(qkv, len(self._shard.heads) * self._spec.head_size)
        self.attention.attend(self.program, qkv, layer, out)
        return out

    def activate(self, x: Activations) -> Activations:
        out = self.pool.like(x, x.width // 2 if self._spec.gated_mlp else x.width)
        kind = (elementwise.ACTIVATIONS.index(self._spec.activation), self._spec.gated_mlp)
        self.program.add(elementwise.activate, x.count, out.width, *kind, x.data, x.stride, out.data, out.stride)
        return out

    def mix_experts(
        self, x: Activations, scores: Activations, mlp_in: PackedMatrix, mlp_out: PackedMatrix
    ) -> Activations:
        return self.matrices.mix_experts(self.program, x, scores, (mlp_in, self.activate, mlp_out))

    def soft_cap(self, x: Activations, cap: float) -> Activations:
        self.program.add(elementwise.soft_cap, x.count, x.stride, x.data, float(cap))
        return x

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
