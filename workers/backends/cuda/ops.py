"""The operations, as kernel launches. None of them reads a value on the host, so all can be captured."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from lockstep.workers.backends.cuda.choices import choose
from lockstep.workers.backends.cuda.device import Device
from lockstep.workers.backends.cuda.kernels import (
    attention,
    by_head,
    flash,
    indexer,
    latent,
    recurrence,
    routing,
    rowwise,
)
from lockstep.workers.backends.cuda.kernels.cache_write import Rotations, rotate_and_store
from lockstep.workers.backends.cuda.kernels.embedding import embed
from lockstep.workers.backends.cuda.kernels.grouped import sort_choices, suits_grouped_mm
from lockstep.workers.backends.cuda.kernels.matmul import Matmuls, Matrix, Parameters
from lockstep.workers.backends.cuda.kernels.quantized import PackedMatrix
from lockstep.workers.backends.cuda.kernels.tiling import plan_attention
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import LONGEST_DECODE, Step, StepNeeds
from lockstep.workers.backends.cuda.storage import KernelStorage
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.torch_ops import TorchOps
from lockstep.workers.ops.attention import AttentionArguments
from lockstep.workers.ops.cache import LayerCache
from lockstep.workers.ops.elementwise import Activation, activate
from lockstep.workers.ops.experts import Routing
from lockstep.workers.ops.interface import AnyOperation, Storage
from lockstep.workers.ops.latent import LatentArguments
from lockstep.workers.ops.linear import linear_by_head
from lockstep.workers.ops.norm import Norm
from lockstep.workers.ops.operation import StepState
from lockstep.workers.ops.recurrent import RecurrenceArguments
from lockstep.workers.ops.rotate import Rotation
from lockstep.workers.ops.span_norm import Spans
from lockstep.workers.protocol.tuning import reaches


class CudaOps(TorchOps):
    step: Step
    flash_run: flash.FlashRun | None = None
    last_seen: Tensor | None = None
    """See `Batch.last_seen`. None if no token of the step sees ahead."""

    def __init__(self, context: RankContext, slots: DeviceSlots, device: Device) -> None:
        super().__init__(context, device.name)
        self._slots, self._queue, config, spec = slots, device, context.config, context.spec
        self.choices = choices = choose(context, device.chip)
        shapes = dict.fromkeys((each.heads(context.shard), self._binding(each.window)) for each in spec.attention)
        self._shapes = {shape: index for index, shape in enumerate(shapes)}
        plans = tuple(
            plan_attention(heads, self.dtype.itemsize, device.chip, config.deterministic, window, choices)
            for heads, window in shapes
        )
        plans = tuple(replace(plan, causal=not spec.is_encoder) for plan in plans)
        one_at_a_time = config.max_model_len + LONGEST_DECODE if config.deterministic else LONGEST_DECODE
        self.needs = StepNeeds(plans, one_at_a_time if spec.cache.states else 0)
        top_k, rows = self._binding(spec.top_k), config.max_num_batched_tokens
        self._chosen = torch.zeros((rows, top_k), dtype=torch.int32, device=self.device) if top_k else None
        """For each row, the positions that the latest indexer chose."""
        self.matmuls = Matmuls(device.chip, config.deterministic, choices)
        self.packed = KernelStorage(device.name, self.dtype, device.chip.native_fp8, choices.fp8_products)
        self.inputs: dict[str, Tensor] = {}
        """Where the graphs look for `Batch.inputs`."""
        self._by_head = replace(self.packed)  # Nothing is compiled for these as they load.

    def step_input(self, name: str, width: int) -> Callable[[], Tensor]:
        if name not in self.inputs:
            rows = self._context.config.max_num_batched_tokens
            self.inputs[name] = torch.zeros((rows, width), dtype=self.dtype, device=self.device)
        return lambda: self.inputs[name][: len(self.step.tokens)]

    def embed(self, tokens: Any, scale: float, positions: Any) -> Tensor:
        table = tokens.matrix if isinstance(tokens.matrix, PackedMatrix) else tokens.matrix.weight
        learned, at = (None, range(0)) if positions is None else (positions.matrix.weight, positions.held)
        out = torch.empty((len(self.step.tokens), tokens.matrix.inputs), dtype=self.dtype, device=self.device)
        embed(self.step.tokens, self._slots.tokens, table, tokens.held, scale, learned, at, out)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return rowwise.soft_cap(x, cap)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return rowwise.activate(x, activation, gated)

    def gate(self, x: Tensor, gates: Tensor, activation: str) -> Tensor:
        return rowwise.apply_gates(x, gates, activation)

    def mean_squares(self, x: Tensor, spans: Spans) -> Tensor:
        return by_head.mean_squares(x, spans)

    def norm_spans(self, x: Tensor, squares: Tensor | None, spans: Spans, weight: Tensor, eps: float) -> Tensor:
        return by_head.norm_spans(x, squares, spans, weight, eps)

    def rotate(self, x: Tensor, how: Rotation) -> Tensor:
        return by_head.rotate(x, self.step.tokens, how)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, *norm)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._context.watch.advance()
        return self.matmuls.linear(x, matrix)

    def linear_to_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.matmuls.linear_to_float32(x, matrix)

    def linear_by_head(self, x: Tensor, matrices: Parameters, heads: int, outputs: int) -> Tensor:
        inputs = x.unflatten(1, (heads, -1))[..., : matrices.inputs]
        if self.matmuls.invariant:
            routes = routing.route_heads(len(x), heads, self.device)
            return self.matmuls.experts(inputs.flatten(0, 1).contiguous(), matrices, routes).view(len(x), -1)
        return torch.bmm(inputs.transpose(0, 1), matrices.weight.mT).transpose(0, 1).contiguous().flatten(1)

    def attend(self, qkv: Tensor, place: LayerCache, how: AttentionArguments) -> Tensor:
        (cache, group, level), window, norms = place, self._binding(how.window), how.head_norms
        table, queries = self._slots.tables[group], qkv.view(cache.dtype)
        shape, cached = self._shapes[how.heads, window], cache.values[level]
        cache_scales = None if cache.scales is None else cache.scales[level]
        rotate_and_store(
            *(qkv, queries, self.step.tokens, table, cached),
            cache_scales=cache_scales,
            rotations=None if how.rotations is None else Rotations(how.rotations, self._slots.first_rotation_rows),
            bias=how.bias,
            gains=norms and (norms[0].weight, norms[1].weight),
            eps=norms[0].eps if norms else 0.0,
            norms_values=how.norms_values,
        )
        out = attention.attend(
            *(queries, cached, table, self.step.tiles[shape], self.needs.plans[shape]),
            cache_scales=cache_scales,
            out_dtype=self.dtype,
            window=window,
            soft_cap=how.score_cap,
            sinks=how.sinks,
            scale=how.scale,
            last_seen=self.last_seen if how.sees_ahead else None,
        )
        if (run := self.flash_run) is not None:
            out[run.rows] = flash.attend(
                *(queries, cached, table, run, self.needs.plans[shape]),
                cache_scales=cache_scales,
                window=window,
                scale=how.scale,
            )
        return out

    def attend_latent(
        self,
        absorbed: Tensor,
        queries: Tensor,
        keys: Tensor,
        index_queries: Tensor | None,
        index_keys: Tensor | None,
        index_weights: Tensor | None,
        place: LayerCache,
        how: LatentArguments,
    ) -> Tensor:
        cached, size = place.cache.values[place.level], place.cache.block_size
        step, chip, chosen = (self.step.tokens, self._slots.tables[place.group]), self._queue.chip, self._chosen
        latent.store(keys, *step, cached, size)
        if chosen is not None and index_queries is not None and index_keys is not None and index_weights is not None:
            indexed = cached[:, how.pages.key_size :]
            latent.store(index_keys, *step, indexed, size)
            indexer.choose(index_queries, index_weights, *step, indexed, size, chosen, chip.multiprocessors)
        programs = 0 if self.matmuls.invariant else self.choices.decode_programs * chip.multiprocessors
        return latent.attend(absorbed, queries, *step, cached, size, how, chosen=chosen, programs=programs)

    def recur(self, qkv: Tensor, gates: Tensor, place: LayerCache, how: RecurrenceArguments) -> Tensor:
        cache, group, level = place
        state = cache.matrices[level], cache.tails[level]
        return recurrence.recur(qkv, gates, self.step.tokens, self.step.runs, self._slots.tables[group], state, how)

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Matrix,
        down: Matrix,
        how: Routing,
        activation: Activation,
        gated: bool,
        adjustments: Tensor,
    ) -> Tensor:
        routes = routing.route(scores, how, adjustments)
        plain = [
            each.weight
            for each in (gate_up, down)
            if isinstance(each, Parameters) and each.bias is None and suits_grouped_mm(each.weight)
        ]
        if len(plain) == 2 and reaches(-(-routes.chosen.numel() // how.num_experts), self.choices.grouped_from_rows):
            groups = sort_choices(routes)
            inner = self.activate_choices(groups.multiply(groups.gather(x), plain[0]), activation, gated, groups.wanted)
            return routing.mix(groups.multiply(inner, plain[1]), routes, groups.places)
        inner = self.activate_choices(self.matmuls.experts(x, gate_up, routes), activation, gated, routes.wanted)
        return routing.mix(self.matmuls.experts(inner, down, routes), routes)

    def activate_choices(self, x: Tensor, activation: Activation, gated: bool, wanted: Tensor | None) -> Tensor:
        """Skip the rows of other ranks' experts, unless the definition stands in for the kernel."""
        if wanted is not None and self.has_kernel(activate):
            return rowwise.activate(x, activation, gated, wanted)
        return self.run(activate, x, activation, gated)

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    def storage(self, operation: AnyOperation) -> Storage:
        if not self.has_kernel(operation):
            return super().storage(operation)
        return self._by_head if operation is linear_by_head else self.packed

    def _run_definition(self, operation: AnyOperation, arguments: tuple[Any, ...]) -> Any:
        define = super()._run_definition
        if operation.capturable:
            return define(operation, arguments)
        leading = list(takewhile(lambda each: each is None or isinstance(each, Tensor), arguments))
        others = arguments[len(leading) :]
        widths = operation.widths(*(None if each is None else each.shape[1] for each in leading), *others)
        rows = len(leading[0] if leading else self.step.tokens)
        assert isinstance(widths, int), "only one result is carried from one graph to the next"

        def call(out: Tensor, *given: Any) -> None:
            """A graph's step ends in padding, which the batch does not have."""
            if count := len(self.batch.positions) if operation.reads_step else rows:
                out[:count] = define(operation, (*(None if x is None else x[:count] for x in given), *others))

        out = torch.zeros((rows, widths), dtype=self.dtype, device=self.device)
        return self._queue.call_on_host(call, out, *leading)

    def _count_rows(self) -> int:
        return len(self.step.tokens)

    def _step_state(self) -> StepState:
        return StepState(self.batch, self._slots.tokens, self._slots.tables, self._slots.first_rotation_rows)

    def _binding(self, window: int | None) -> int | None:
        """A window or a top-k that no sequence can outgrow is none, and the kernel is faster without."""
        return window if window and window < self._context.config.max_model_len else None
