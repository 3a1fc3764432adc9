"""Compiling the kernels on a thread apart, while the weights load."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from lockstep.workers.backends.cuda.device import Device
from lockstep.workers.backends.cuda.kernels import routing
from lockstep.workers.backends.cuda.kernels.flash import FlashRun
from lockstep.workers.backends.cuda.kernels.grouped import sort_choices
from lockstep.workers.backends.cuda.kernels.jit import ceil_div
from lockstep.workers.backends.cuda.kernels.matmul import MOST_NARROW_ROWS, Matrix, Parameters, add_parts, arguments_of
from lockstep.workers.backends.cuda.kernels.quantized import PackedMatrix
from lockstep.workers.backends.cuda.kernels.records import words_in
from lockstep.workers.backends.cuda.kernels.sampling.fields import Rows
from lockstep.workers.backends.cuda.kernels.sampling.sampler import Needs, sample
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits, LogitSlice
from lockstep.workers.backends.cuda.memory import AbsentPeers
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.packing import pack_matrices
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import StepLayout
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import LOGIT_ROW, SAMPLE
from lockstep.workers.decoder.trace import Call, trace
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.ops.experts import Routing, mix_experts
from lockstep.workers.ops.linear import embed, linear, linear_by_head, linear_to_float32
from lockstep.workers.quantization.params import QuantParams
from lockstep.workers.specs.sharding import ModelSlices, vocab_widths


@contextmanager
def precompiling(context: RankContext, device: Device, ops: CudaOps, slots: DeviceSlots) -> Iterator[None]:
    """Launch each kernel in the shard's sizes and types: a matmul as soon as the first matrix of its sort is in."""
    if triton.knobs.runtime.interpret:
        yield
        return
    launches, seen = _Launches(context, ops, slots), set[Hashable]()
    pending: list[Future[None]] = []

    def run(launch: Callable[[], None]) -> None:
        with device.running():
            launch()

    def on_load(matrix: Matrix, of_experts: bool) -> None:
        told = (*arguments_of(matrix).values(), matrix.bias, of_experts)
        if (sort := tuple(value.dtype if isinstance(value, Tensor) else value for value in told)) not in seen:
            seen.add(sort)
            pending.append(thread.submit(run, partial(launches.experts if of_experts else launches.linear, matrix)))

    with ThreadPoolExecutor(1, "precompile") as thread:
        pending += [thread.submit(run, launch) for launch in (launches.layers, launches.sampling)]
        unwatched, ops.packed.on_load = ops.packed.on_load, on_load
        try:
            yield
        finally:
            ops.packed.on_load = unwatched
        for future in pending:
            future.result()


class _Launches:
    """On zeros, and on one row of padding."""

    def __init__(self, context: RankContext, ops: CudaOps, slots: DeviceSlots) -> None:
        self._context, self._spec, self._ops, self._slots = context, context.spec, ops, slots
        spec, shard = context.spec, context.shard
        calls = trace(spec, shard, context.config.max_model_len, DummyWeights(spec, shard), ops)
        self._calls = [call for call in calls if ops.has_kernel(call.operation)]
        self._routings: set[Routing] = {call.arguments[4] for call in self._calls if call.operation is mix_experts}

    def layers(self) -> None:
        layout = StepLayout.largest(1, self._ops.needs)._replace(copies=1, runs=(1, 1))
        words = self._zeros(sum(layout.sizes), dtype=torch.int32)
        self._ops.step = layout.view(words)
        self._slots.claim_digest(np.zeros(1, np.int32), 1)
        self._slots.guard(words)
        if self._ops.choices.flash_from_rows:
            edges = torch.arange(2, dtype=torch.int32, device=words.device).repeat(2, 1)
            self._ops.flash_run = FlashRun(slice(1), self._ops.step.copies, edges, 1, 1, 1, 1)
        for call in self._calls:
            self._launch(call)
        if self._ops.has_kernel(linear) or self._routings:
            add_parts(self._zeros(2, 1, dtype=torch.float32), self._zeros(1))

    def sampling(self) -> None:
        if "sample" not in self._context.config.kernels or self._spec.pooling or not self._spec.is_last_stage:
            return
        widths, rank = vocab_widths(self._spec, self._context.shard), self._context.shard.rank
        own = LogitSlice(self._zeros(1, widths[rank]), sum(widths[:rank]))
        logits = Logits([own], widths, AbsentPeers(self._context).gather_columns)
        rows, samples = (self._zeros(1, words_in(record), dtype=torch.int32) for record in (LOGIT_ROW, SAMPLE))
        records = Rows(rows, self._slots.params, self._slots.tokens, self._zeros(1, dtype=torch.int32))
        for adjustment in (False, True):  # Adjusted scores are of another type.
            sample(logits, records, Needs(adjustment, race=True, top_k=1, top_p=True, logprobs=True), samples)

    def linear(self, matrix: Matrix) -> None:
        if self._ops.has_kernel(linear) and (self._ops.matmuls.invariant or not isinstance(matrix, Parameters)):
            unpacked = self._ops.choices.unpack_from_rows if isinstance(matrix, PackedMatrix) else None
            for rows in (1, MOST_NARROW_ROWS + 1, unpacked or 1):
                self._ops.matmuls.linear(self._zeros(rows, matrix.inputs), matrix)

    def experts(self, matrices: Matrix) -> None:
        for how in self._routings:
            for tokens in (1, ceil_div((MOST_NARROW_ROWS + 1) * how.num_experts, how.experts_per_token)):
                routes = self._routes(tokens, how)
                for rows in {tokens, tokens if routes.wanted is None else routes.chosen.numel()}:
                    self._ops.matmuls.experts(self._zeros(rows, matrices.inputs), matrices, routes)

    def _launch(self, call: Call) -> None:
        """Matmuls wait for their matrices."""
        if call.operation is embed:
            tokens, scale, positions = call.arguments
            learned = positions and positions._replace(matrix=Parameters(self._zeros(1, self._spec.hidden_size), None))
            self._ops.embed(tokens._replace(matrix=self._embedding()), scale, learned)
        elif call.operation is mix_experts:
            self._around_experts(call)
        elif call.operation not in (linear, linear_by_head, linear_to_float32):
            call.run(self._ops, *(self._zeros(1, width) for width in call.widths))

    def _around_experts(self, call: Call) -> None:
        width, _, gate_up, _, how, activation, gated, _ = call.arguments
        outputs, routes = self._zeros(how.experts_per_token, width), self._routes(1, how)
        routing.mix(outputs, routes)
        self._ops.activate_choices(self._zeros(len(outputs), gate_up.outputs), activation, gated, routes.wanted)
        add_parts(self._zeros(2, 1, dtype=torch.float32), self._zeros(1), routes.wanted)
        if self._ops.choices.grouped_from_rows:
            groups = sort_choices(routes)
            routing.mix(groups.gather(self._zeros(1, width)), routes, groups.places)

    def _routes(self, tokens: int, how: Routing) -> routing.Routes:
        adjustments = self._zeros(2, how.num_experts, dtype=torch.float32)
        return routing.route(self._zeros(tokens, how.num_experts), how, adjustments)

    def _embedding(self) -> Matrix:
        """Return a table of the right sort. It has one row, and is not read, as padding looks up nothing."""
        width, part = self._spec.hidden_size, ModelSlices(self._spec, self._context.shard)[0]["embedding"]
        if scheme_for(self._spec, self._context.config.quantization, "embedding", part) is None:
            return Parameters(self._zeros(1, width), None)
        quant = QuantParams("int8", np.zeros((1, 1), np.float32), None, np.zeros(width, np.int32))
        return pack_matrices([np.zeros((1, width), np.uint8)], [quant], None, self._slots.tokens.device, False)

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self._ops.dtype, device=self._slots.tokens.device)
