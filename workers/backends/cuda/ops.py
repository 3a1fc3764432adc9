"""The operations, as kernel launches. None of them reads a value on the host, so all can be captured."""

from typing import Any

import torch
from torch import Tensor

from lockstep.workers.backends.cuda.choices import choose
from lockstep.workers.backends.cuda.device import Device
from lockstep.workers.backends.cuda.kernels import attention, flash, routing, rowwise
from lockstep.workers.backends.cuda.kernels.cache_write import Rotations, rotate_and_store
from lockstep.workers.backends.cuda.kernels.embedding import embed
from lockstep.workers.backends.cuda.kernels.grouped import sort_choices, suits_grouped_mm
from lockstep.workers.backends.cuda.kernels.matmul import Matmuls, Matrix, Parameters
from lockstep.workers.backends.cuda.kernels.quantized import PackedMatrix
from lockstep.workers.backends.cuda.kernels.tiling import plan_attention
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import Step
from lockstep.workers.backends.cuda.storage import KernelStorage
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.torch_ops import TorchOps
from lockstep.workers.ops.attention import AttentionArguments
from lockstep.workers.ops.cache import LayerCache
from lockstep.workers.ops.elementwise import Activation, activate
from lockstep.workers.ops.experts import Routing
from lockstep.workers.ops.interface import AnyOperation, Storage
from lockstep.workers.ops.norm import Norm
from lockstep.workers.ops.operation import StepState
from lockstep.workers.protocol.tuning import reaches


class CudaOps(TorchOps):
    step: Step
    flash_run: flash.FlashRun | None = None

    def __init__(self, context: RankContext, slots: DeviceSlots, device: Device) -> None:
        super().__init__(context, device.name)
        self._slots, self._queue, config = slots, device, context.config
        (heads,) = {each.heads(context.shard) for each in context.spec.attention}  # A step is tiled for one shape.
        windows = tuple(dict.fromkeys(self._binding(each.window) for each in context.spec.attention))
        self.choices = choices = choose(context, device.chip)
        self.plan = plan_attention(heads, self.dtype.itemsize, device.chip, config.deterministic, windows, choices)
        self.matmuls = Matmuls(device.chip, config.deterministic, choices)
        self.packed = KernelStorage(device.name, self.dtype, device.chip.native_fp8, choices.fp8_products)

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

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, *norm)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self._context.watch.advance()
        return self.matmuls.linear(x, matrix)

    def attend(self, qkv: Tensor, place: LayerCache, how: AttentionArguments) -> Tensor:
        (cache, group, level), window, norms = place, self._binding(how.window), how.head_norms
        table, queries = self._slots.tables[group], qkv.view(cache.dtype)
        cache_scales = None if cache.scales is None else cache.scales[level]
        rotate_and_store(
            *(qkv, queries, self.step.tokens, table, cache.values[level]),
            cache_scales=cache_scales,
            rotations=None if how.rotations is None else Rotations(how.rotations, self._slots.first_rotation_rows),
            bias=how.bias,
            gains=norms and (norms[0].weight, norms[1].weight),
            eps=norms[0].eps if norms else 0.0,
        )
        out = attention.attend(
            *(queries, cache.values[level], table, self.step.tiles[self.plan.windows.index(window)], self.plan),
            cache_scales=cache_scales,
            out_dtype=self.dtype,
            window=window,
            soft_cap=how.score_cap,
            scale=how.scale,
        )
        if (run := self.flash_run) is not None:
            out[run.rows] = flash.attend(
                *(queries, cache.values[level], table, run, self.plan),
                cache_scales=cache_scales,
                window=window,
                scale=how.scale,
            )
        return out

    def mix_experts(
        self, x: Tensor, scores: Tensor, gate_up: Matrix, down: Matrix, how: Routing, activation: Activation
    ) -> Tensor:
        routes = routing.route(scores, how.experts_per_token, how.renormalized)
        plain = [
            each.weight for each in (gate_up, down) if isinstance(each, Parameters) and suits_grouped_mm(each.weight)
        ]
        if len(plain) == 2 and reaches(-(-routes.chosen.numel() // how.num_experts), self.choices.grouped_from_rows):
            groups = sort_choices(routes)
            inner = self.run(activate, groups.multiply(x.index_select(0, groups.tokens), plain[0]), activation, True)
            return routing.mix(groups.multiply(inner, plain[1]), routes, groups.places)
        inner = self.run(activate, self.matmuls.experts(x, gate_up, routes), activation, True)
        return routing.mix(self.matmuls.experts(inner, down, routes), routes)

    def storage(self, operation: AnyOperation) -> Storage:
        return self.packed if self.has_kernel(operation) else super().storage(operation)

    def _run_definition(self, operation: AnyOperation, arguments: tuple[Any, ...]) -> Any:
        define = super()._run_definition
        if operation.capturable:
            return define(operation, arguments)
        widths = operation.widths(*(each.shape[1] if isinstance(each, Tensor) else each for each in arguments))
        rows = len(arguments[0] if isinstance(arguments[0], Tensor) else self.step.tokens)
        assert isinstance(widths, int), "only one result is carried from one graph to the next"

        def call(out: Tensor, *given: Any) -> None:
            """A graph's step ends in padding, which the batch does not have."""
            if count := len(self.batch.positions) if operation.reads_step else rows:
                out[:count] = define(operation, tuple(x[:count] if isinstance(x, Tensor) else x for x in given))

        out = torch.zeros((rows, widths), dtype=self.dtype, device=self.device)
        return self._queue.call_on_host(call, out, *arguments)

    def _step_state(self) -> StepState:
        return StepState(self.batch, self._slots.tokens, self._slots.tables, self._slots.first_rotation_rows)

    def _binding(self, window: int | None) -> int | None:
        """A window that no sequence can outgrow is none, and the kernel is faster without."""
        return window if window and window < self._context.config.max_model_len else None
