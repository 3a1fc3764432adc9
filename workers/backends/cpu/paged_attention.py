"""A rank's KV cache, and the kernel calls that fill it and attend over it."""

import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.arena import Arena
from lockstep.workers.backends.cpu.buffers import Activations, BatchBuffers
from lockstep.workers.backends.cpu.kernels import attention, cache_write, pages
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.backends.cpu.packing import aligned_zeros
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.planning.precision import caches_fixed_point
from lockstep.workers.specs.rope import rotation_tables

_READY_TOKENS, _MOST_READY_BYTES = 16384, 256 * 2**20
_PIECE_BYTES = 2**20


class PagedAttention:
    def __init__(self, context: RankContext, slots: HostSlots, batch: BatchBuffers) -> None:
        self._config, self._spec, self._batch = context.config, context.spec, batch
        self._tables, self._first_rotation_rows = slots.tables.array, slots.first_rotation_rows
        self._heads, self._kv_heads = len(context.shard.heads), len(context.shard.kv_heads)
        fixed_point = caches_fixed_point(self._spec, self._config)
        self._head_words, self._page_words = pages.page_shape(
            self._spec.head_size, self._config.block_size, fixed_point
        )
        self.cache = aligned_zeros((0,), np.int32 if fixed_point else np.float32)
        """[cache depth, keys and values, blocks, a block's pages]."""
        self._rotations, self._rotations_of = rotation_tables(self._spec, self._config.max_model_len)
        self._first_heads = np.searchsorted(context.shard.kv_head_of, np.arange(self._kv_heads + 1))
        self._scratch = aligned_zeros((context.threads, *attention.scratch_shape(self._spec.head_size)), np.float32)
        self._lists = aligned_zeros((context.threads, attention.LIST_WORDS), np.int64)
        self._backed_blocks = 0
        self._claims = aligned_zeros((1,), np.int64)

    def allocate(self, num_blocks: int) -> None:
        shape = (self._spec.cache.depth, 2, num_blocks, self._kv_heads * self._page_words)
        if self.cache.shape != shape:
            self.cache, self._backed_blocks = Arena().zeros(shape, self.cache.dtype), 0

    def back_next_blocks(self) -> Iterator[None]:
        """Have the system supply the memory just past the blocks in use, a piece at a time.

        The cache costs nothing until it is touched, and the pool hands out low blocks first. But a first touch inside
        a step costs a prompt a tenth of its time, and in a virtual machine much more.
        """
        words = self.cache.view(np.int32)
        ahead = min(_READY_TOKENS // self._config.block_size, _MOST_READY_BYTES // words[:, :, 0].nbytes)
        wanted = min(int(self._tables.max()) + ahead, words.shape[2])
        while (first := self._backed_blocks) < wanted:
            end = min(first + 1 + _PIECE_BYTES // words[0, 0, 0].nbytes, wanted)
            for plane in words.reshape(-1, *words.shape[2:]):
                plane[first:end].reshape(-1)[:: mmap.PAGESIZE // words.itemsize] |= 0
                yield
            self._backed_blocks = end

    def norm_heads(
        self, program: Program, qkv: Activations, for_queries: NDArray[np.float32], for_keys: NDArray[np.float32]
    ) -> None:
        sizes = (self._heads, self._kv_heads, self._spec.head_size)
        weights = (for_queries, for_keys, self._spec.norm_eps)
        program.add(cache_write.norm_heads, qkv.count, *sizes, *weights, qkv.data, qkv.stride)

    def attend(self, program: Program, qkv: Activations, layer: int, out: Activations) -> None:
        batch, spec, longest = self._batch, self._spec, self._config.max_model_len
        rotations = self._rotations[self._rotations_of[layer]]
        tokens = (qkv.count, batch.token_slots, batch.positions)
        if pairs := rotations.shape[1] // 2:
            heads = (self._heads + self._kv_heads, spec.head_size)
            angles = (self._first_rotation_rows, rotations, pairs)
            program.add(cache_write.rotate, *tokens, *angles, *heads, qkv.data, qkv.stride)
        group, index = spec.cache.places[layer]
        sizes = (self._heads, self._kv_heads, spec.head_size, self._config.block_size)
        layout = (self._head_words, self._page_words, self._tables.shape[2])
        maths = (min(spec.window(layer) or longest, longest), spec.score_scale, spec.score_cap or 0)
        paged = (self._tables[group], np.array([(*sizes, *layout, *maths)], pages.LAYER))
        source = (*self.cache[index], qkv.data, qkv.stride)
        program.add(cache_write.write_cache, *tokens, *paged, *source, self._claims)
        program.add(
            attention.attend,
            *(batch.sequence_count, batch.runs, *tokens[1:], *paged, self._first_heads, *source, out.data, out.stride),
            *(self._scratch, *self._scratch.shape[1:], self._lists, self._claims),
        )
