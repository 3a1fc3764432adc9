"""A rank's KV cache, and the kernel calls that fill it and attend over it."""

import mmap
from collections.abc import Iterator

import numpy as np

from lockstep.workers.backends.cpu.arena import Arena
from lockstep.workers.backends.cpu.buffers import Activations, BatchBuffers
from lockstep.workers.backends.cpu.kernels import attention, cache_write, elementwise, pages
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.backends.cpu.packing import aligned_zeros, as_array
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.ops.attention import AttentionArguments, Heads
from lockstep.workers.ops.cache import CacheFormat, LayerCache

_READY_TOKENS, _MOST_READY_BYTES = 16384, 256 * 2**20
_PIECE_BYTES = 2**20


class PagedAttention:
    def __init__(
        self, context: RankContext, heads: Heads, cache_format: CacheFormat, slots: HostSlots, batch: BatchBuffers
    ) -> None:
        self._config, self._heads, self._depth, self._batch = context.config, heads, cache_format.depth, batch
        self._tables, self._first_rotation_rows = slots.tables.array, slots.first_rotation_rows
        fixed_point = cache_format.encoding == "fixed point"
        self._head_words, self._page_words = pages.page_shape(heads.size, cache_format.block_size, fixed_point)
        self.cache = aligned_zeros((0,), np.int32 if fixed_point else np.float32)
        """[cache depth, keys and values, blocks, a block's pages]."""
        self._first_heads = np.searchsorted(heads.kv_head_of, np.arange(heads.kv + 1))
        self._scratch = aligned_zeros((context.threads, *attention.scratch_shape(heads.size)), np.float32)
        self._lists = aligned_zeros((context.threads, attention.LIST_WORDS), np.int64)
        self._backed_blocks = 0
        self._claims = aligned_zeros((1,), np.int64)

    def allocate(self, num_blocks: int) -> None:
        shape = (self._depth, 2, num_blocks, self._heads.kv * self._page_words)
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

    def attend(
        self, program: Program, qkv: Activations, place: LayerCache, how: AttentionArguments, out: Activations
    ) -> None:
        """The cache is in float32 if keys have a bias, so they keep all of it."""
        batch, heads, longest = self._batch, self._heads, self._config.max_model_len
        tokens, sizes = (qkv.count, batch.token_slots, batch.positions), (heads.queries, heads.kv, heads.size)
        if how.bias is not None:
            program.add(elementwise.add_bias, qkv.count, qkv.width, qkv.stride, qkv.data, as_array(how.bias.values))
        if how.head_norms is not None:
            gains, eps = [as_array(norm.weight) for norm in how.head_norms], how.head_norms[0].eps
            program.add(cache_write.norm_heads, qkv.count, *sizes, *gains, eps, qkv.data, qkv.stride)
        if how.rotations is not None:
            angles = (self._first_rotation_rows, as_array(how.rotations), how.rotations.shape[1] // 2)
            program.add(
                cache_write.rotate, *tokens, *angles, heads.queries + heads.kv, heads.size, qkv.data, qkv.stride
            )
        layout = (self._config.block_size, self._head_words, self._page_words, self._tables.shape[2])
        maths = (min(how.window or longest, longest), how.scale, how.score_cap or 0)
        paged = (self._tables[place.group], np.array([(*sizes, *layout, *maths)], pages.LAYER))
        source = (*self.cache[place.level], qkv.data, qkv.stride)
        program.add(cache_write.write_cache, *tokens, *paged, *source, self._claims)
        program.add(
            attention.attend,
            *(batch.sequence_count, batch.runs, *tokens[1:], *paged, self._first_heads, *source, out.data, out.stride),
            *(self._scratch, *self._scratch.shape[1:], self._lists, self._claims),
        )
