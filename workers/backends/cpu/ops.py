"""The operations for CPUs. They compute nothing: each adds its kernels to the program being recorded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from lockstep.workers.backends.cpu.buffers import ActivationPool, Activations, BatchBuffers
from lockstep.workers.backends.cpu.collectives import Exchange, Terms
from lockstep.workers.backends.cpu.kernels import by_head, elementwise, experts, rowwise
from lockstep.workers.backends.cpu.latent_attention import PagedLatents
from lockstep.workers.backends.cpu.lora import LoraCalls, PackedLora
from lockstep.workers.backends.cpu.matrices import Matrices
from lockstep.workers.backends.cpu.native.host import CONVERTS_FLOAT16
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.backends.cpu.packing import PackedMatrix, as_array, pack_floats
from lockstep.workers.backends.cpu.paged_attention import BlockMemory, PagedAttention
from lockstep.workers.backends.cpu.recurrent_states import RecurrentStates
from lockstep.workers.backends.cpu.selection import RowSelection
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.ops.attention import AttentionArguments, KvPages
from lockstep.workers.ops.cache import Cache, CacheFormat, LayerCache, Pages
from lockstep.workers.ops.elementwise import Activation, activate
from lockstep.workers.ops.experts import Routing
from lockstep.workers.ops.interface import AnyOperation, GivenRows, Ops, Storage
from lockstep.workers.ops.latent import LatentArguments, LatentPages
from lockstep.workers.ops.lora import LoraShape
from lockstep.workers.ops.norm import Norm, add_norm
from lockstep.workers.ops.recurrent import RecurrenceArguments, StatePages
from lockstep.workers.ops.rotate import Rotation
from lockstep.workers.ops.span_norm import Spans
from lockstep.workers.planning.precision import cache_format
from lockstep.workers.weights import Array, Weight


class _KernelStorage:
    def __init__(
        self, context: RankContext, matrices: Matrices, slots: HostSlots, batch: BatchBuffers, blocks: BlockMemory
    ) -> None:
        self._context, self._matrices, self._slots, self._batch, self._blocks = context, matrices, slots, batch, blocks

    def matrix(self, weight: Weight) -> PackedMatrix:
        return self._matrices.load(weight)

    def experts(self, weights: Iterable[Weight], count: int) -> PackedMatrix:
        return self._matrices.load_experts(weights)

    def floats(self, values: Array) -> Array:
        return pack_floats(values)

    def lora(self, shape: LoraShape) -> PackedLora:
        halves = CONVERTS_FLOAT16 and self._context.config.dtype != "float32"
        return PackedLora(shape, np.float16 if halves else np.float32)

    def cache(self, pages: Pages, cache_format: CacheFormat) -> Cache:
        if isinstance(pages, StatePages):
            return RecurrentStates(self._context, pages, cache_format, self._slots, self._batch)
        if isinstance(pages, LatentPages):
            return PagedLatents(self._context, pages, cache_format, self._slots, self._batch)
        assert isinstance(pages, KvPages)
        return PagedAttention(self._context, pages.heads, cache_format, self._slots, self._batch, self._blocks)


class CpuOps(Ops):
    """Activations are always float32. `--dtype` decides how the KV cache is stored, and see `matrices`."""

    program: Program
    exchange: Exchange | None = None

    def __init__(self, context: RankContext, slots: HostSlots) -> None:
        super().__init__(context.config.kernels, cache_format(context.spec, context.config), context.memory)
        self._context, self._slots = context, slots
        sizes = context.config.max_num_batched_tokens, context.config.max_num_seqs
        self.batch = BatchBuffers(*sizes, causal=not context.spec.is_encoder)
        self.pool = ActivationPool()
        self.matrices = Matrices(context, self.pool)
        self.blocks = BlockMemory(context, self.cache_format, slots)
        self._packed = _KernelStorage(context, self.matrices, slots, self.batch, self.blocks)
        self._selection: RowSelection | None = None
        self._lora_calls: LoraCalls | None = None
        self._mixers_left = 0

    def record(self, program: Program, selection: RowSelection | None = None) -> None:
        """Record into `program` from now on, and into the selection's after the model's last token mixer."""
        self.program, self._selection = program, selection
        self._mixers_left = len(self._context.spec.held_mixers)

    @contextmanager
    def on_all_rows(self) -> Iterator[None]:
        """Put the selection off until the end of this block."""
        selection, self._selection = self._selection, None
        yield
        self._selection = selection
        self.program = selection.program if selection else self.program

    def run(self, operation: AnyOperation, *arguments: Any) -> Any:  # type: ignore[override]
        if self._selection is not None and self.program is self._selection.program:
            assert not operation.reads_step, f"{operation.name} needs all rows"
            arguments = tuple(self._selection.select(x) if self._has_all_tokens(x) else x for x in arguments)
        result = super().run(operation, *arguments)
        self._mixers_left -= operation.mixes_tokens
        if self._selection is not None and self._mixers_left == 0:
            self.program = self._selection.program
        return result

    def step_input(self, name: str, width: int) -> Callable[[], Any]:
        if name not in self.batch.inputs:
            self.batch.inputs[name] = self._take_token_rows(width)
        return lambda: self.batch.inputs[name]

    def given_rows(self, width: int) -> GivenRows:
        rows: Any = self._take_token_rows(width)
        return GivenRows(rows.data[:, :width], lambda: rows)

    def embed(self, tokens: Any, scale: float, positions: Any) -> Activations:
        batch = self.batch
        out = self._take_token_rows(tokens.matrix.inputs)
        self.matrices.look_up(self.program, tokens.matrix, batch.ids, tokens.held, out, add=False)
        if scale != 1:
            self.program.add(elementwise.scale, out.count, out.stride, out.data, float(scale))
        if positions is not None:
            self.matrices.look_up(self.program, positions.matrix, batch.positions, positions.held, out, add=True)
        return out

    def add(self, x: Activations, y: Activations) -> Activations:
        self.program.add(elementwise.add, x.count, x.stride, x.data, y.data)
        return x

    def scale(self, x: Activations, factor: float) -> Activations:
        self.program.add(elementwise.scale, x.count, x.stride, x.data, float(factor))
        return x

    def soft_cap(self, x: Activations, cap: float) -> Activations:
        self.program.add(elementwise.soft_cap, x.count, x.stride, x.data, float(cap))
        return x

    def activate(self, x: Activations, activation: Activation, gated: bool) -> Activations:
        out, kind = self.pool.like(x, x.width // 2 if gated else x.width), elementwise.ACTIVATIONS.index(activation)
        self.program.add(elementwise.activate, x.count, out.width, kind, gated, x.data, x.stride, out.data, out.stride)
        return out

    def gate(self, x: Activations, gates: Activations, activation: str) -> Activations:
        opening = (gates.data, gates.stride, gates.width)
        self.program.add(elementwise.gate, x.count, x.width, activation == "silu", x.data, x.stride, *opening)
        return x

    def mean_squares(self, x: Activations, spans: Spans) -> Activations:
        out, table = self.pool.like(x, len(spans.each)), as_array(spans.table)
        self.program.add(by_head.mean_squares, x.count, table, out.width, x.data, x.stride, out.data, out.stride)
        return out

    def norm_spans(
        self, x: Activations, squares: Activations | None, spans: Spans, weight: Array, eps: float
    ) -> Activations:
        table, given = as_array(spans.table), (squares.data, squares.stride) if squares else (x.data, 0)
        self.program.add(by_head.norm_spans, x.count, table, len(table), x.data, x.stride, *given, weight, eps)
        return x

    def rotate(self, x: Activations, how: Rotation) -> Activations:
        angles = (self.batch.positions, as_array(how.table), how.table.shape[1] // 2, how.interleaved)
        self.program.add(by_head.rotate, x.count, *angles, how.first, how.head_size, x.width, x.data, x.stride)
        return x

    def add_norm(self, x: Activations, residual: Activations | None, norm: Norm) -> tuple[Activations, Activations]:
        total = residual or self.pool.like(x, x.width)
        bias = (
            self.load_table(("zeros", x.width), lambda: np.zeros(x.width), add_norm) if norm.bias is None else norm.bias
        )
        how = (residual is not None, norm.centred, norm.eps, as_array(norm.weight), as_array(bias))
        terms = Terms(x.data) if self.exchange is None else self.exchange.terms(self.program, x)
        self.program.add(rowwise.add_norm, x.count, x.width, x.stride, *terms, x.data, total.data, *how)
        return x, total

    def linear(self, x: Activations, matrix: PackedMatrix) -> Activations:
        return self.matrices.linear(self.program, x, matrix)

    linear_to_float32 = linear

    def add_lora(self, y: Activations, x: Activations, choices: Activations, lora: PackedLora) -> Activations:
        if self._lora_calls is None or self._lora_calls.program is not self.program:
            self._lora_calls = LoraCalls(self.program, self.pool, choices)
        self._lora_calls.add(y, x, lora)
        return y

    def linear_by_head(self, x: Activations, matrices: PackedMatrix, heads: int, outputs: int) -> Activations:
        return self.matrices.linear_by_head(self.program, x, matrices)

    def attend(self, qkv: Activations, place: LayerCache, how: AttentionArguments) -> Activations:
        out = self.pool.like(qkv, how.heads.queries * how.heads.size)
        place.cache.attend(self.program, qkv, place, how, out)
        return out

    def attend_latent(
        self,
        absorbed: Activations,
        queries: Activations,
        keys: Activations,
        index_queries: Activations | None,
        index_keys: Activations | None,
        index_weights: Activations | None,
        place: LayerCache,
        how: LatentArguments,
    ) -> Activations:
        out, indexing = self.pool.like(absorbed, absorbed.width), (index_queries, index_keys, index_weights)
        place.cache.attend(self.program, (absorbed, queries, keys), indexing, place, how, out)
        return out

    def recur(self, qkv: Activations, gates: Activations, place: LayerCache, how: RecurrenceArguments) -> Activations:
        out = self.pool.like(qkv, how.pages.heads * how.pages.value_size)
        place.cache.recur(self.program, qkv, gates, place, how, out)
        return out

    def mix_experts(
        self,
        x: Activations,
        scores: Activations,
        gate_up: PackedMatrix,
        down: PackedMatrix,
        routing: Routing,
        activation: Activation,
        gated: bool,
        adjustments: Array,
    ) -> Activations:
        mlp = (gate_up, lambda inner: self.run(activate, inner, activation, gated), down)
        return self.matrices.mix_experts(self.program, x, scores, routing, adjustments, mlp)

    def zeros_like(self, x: Activations) -> Activations:
        out = self.pool.like(x, x.width)
        self.program.add(experts.clear, out.count, out.stride, out.data)
        return out

    def place_images(self, x: Any, depth: int) -> None:
        import torch

        data, count, width = torch.from_numpy(x.data), x.count, x.width
        self.program.add_python(lambda: self.image_rows and self.image_rows.place(data[: count[0], :width], depth))

    def all_reduce(self, x: Any) -> Any:
        if self.exchange is not None:
            self.exchange.all_reduce(self.program, x)
        return x

    def gather_columns(self, x: Any, widths: list[int]) -> Any:
        if self.exchange is None:
            return x
        out = self.pool.like(x, sum(widths))
        self.exchange.gather_columns(self.program, x, widths, out)
        return out

    def storage(self, operation: AnyOperation) -> Storage:
        return self._packed if self.has_kernel(operation) else self._plain

    @cached_property
    def _plain(self) -> Storage:
        import torch

        from lockstep.workers.ops.tensors import TorchStorage

        return TorchStorage(torch.device("cpu"), torch.float32)

    def _run_definition(self, operation: AnyOperation, arguments: tuple[Any, ...]) -> Any:
        import torch

        from lockstep.workers.backends.cpu.definitions import record_definition

        torch.set_num_threads(self._context.threads)

        def call(*given: Any) -> Any:
            self._context.watch.advance()
            step = [self._slots.step_state(self.batch.current)] if operation.reads_step else []
            return operation.definition(*step, *given)

        first = arguments[0]
        take_rows = partial(self.pool.like, first) if isinstance(first, Activations) else self._take_token_rows
        return record_definition(self.program, operation, arguments, take_rows, call)

    def _has_all_tokens(self, x: object) -> bool:
        return isinstance(x, Activations) and np.shares_memory(x.count, self.batch.token_count)

    def _take_token_rows(self, width: int) -> Activations:
        return self.pool.take(len(self.batch.ids), width, self.batch.token_count)
