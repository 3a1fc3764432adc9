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
from lockstep.workers.backends.cuda.kernels.jit import ceil_div
from lockstep.workers.backends.cuda.kernels.logprobs import report_logprobs
from lockstep.workers.backends.cuda.kernels.matmul import MOST_NARROW_ROWS, Matrix, add_parts, arguments_of
from lockstep.workers.backends.cuda.kernels.records import words_in
from lockstep.workers.backends.cuda.kernels.sampler import sample
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.packing import pack_matrices
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import Layout
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.ops import Parameters, QkvBias
from lockstep.workers.batch import LOGIT_ROW, SAMPLE
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.quantization.params import QuantParams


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
        ops.on_load = on_load
        try:
            yield
        finally:
            ops.on_load = None
        for future in pending:
            future.result()


class _Launches:
    """On zeros, and on one row of padding."""

    def __init__(self, context: RankContext, ops: CudaOps, slots: DeviceSlots) -> None:
        self._context, self._spec, self._ops, self._slots = context, context.spec, ops, slots

    def layers(self) -> None:
        spec, shard, ops, zeros = self._spec, self._context.shard, self._ops, self._zeros
        layout, heads = Layout.of_decodes(1, ops.plan)._replace(prefills=1), ops.plan.heads
        words = zeros(sum(layout.sizes), dtype=torch.int32)
        ops.step = layout.view(words)
        self._slots.claim_digest(np.zeros(1, np.int32), 1)
        self._slots.guard(words)

        learned = Parameters(zeros(1, spec.hidden_size), None) if spec.rope_frequencies is None else None
        x, gain = ops.embed(self._embedding(), learned), zeros(spec.hidden_size, dtype=torch.float32)
        for residual in (None, x):
            ops.add_norm(x, residual, Parameters(gain, gain if "final_norm" in spec.biased else None))
        head_norm = Parameters(zeros(heads.size, dtype=torch.float32), None)
        width = (heads.queries + 2 * heads.kv) * heads.size
        bias = QkvBias(*(zeros(width, dtype=torch.float32) for _ in range(2))) if spec.has_key_bias else None
        for layer in {spec.window(layer): layer for layer in range(spec.num_layers)}.values():
            ops.attend(zeros(1, width), layer, (head_norm, head_norm) if spec.head_norms else None, bias)
        if len(spec.expert_layers) < spec.num_layers:
            ops.activate(zeros(1, len(shard.mlp) * (2 if spec.gated_mlp else 1)))
        if spec.mixture:
            ops.activate(zeros(1, 2 * len(shard.expert_mlp)))
            routing.mix(zeros(spec.mixture.experts_per_token, spec.hidden_size), self._routes(1))
        if spec.logit_cap is not None:
            ops.soft_cap(zeros(1, len(shard.vocab)), spec.logit_cap)
        add_parts(zeros(2, 1, dtype=torch.float32), zeros(1))

    def sampling(self) -> None:
        logits = self._zeros(1, self._spec.vocab_size)
        rows, samples = (self._zeros(1, words_in(record), dtype=torch.int32) for record in (LOGIT_ROW, SAMPLE))
        sample(logits, rows, self._slots.params, self._slots.tokens, samples, self._zeros(1, dtype=torch.int32))
        report_logprobs(logits, rows, samples)

    def linear(self, matrix: Matrix) -> None:
        if self._ops.matmuls.invariant or not isinstance(matrix, Parameters):
            for rows in (1, MOST_NARROW_ROWS + 1):
                self._ops.matmuls.linear(self._zeros(rows, arguments_of(matrix)["inputs"]), matrix)

    def experts(self, matrices: Matrix) -> None:
        mixture = self._spec.mixture
        assert mixture is not None
        for tokens in (1, ceil_div((MOST_NARROW_ROWS + 1) * mixture.num_experts, mixture.experts_per_token)):
            x = self._zeros(tokens, arguments_of(matrices)["inputs"])
            self._ops.matmuls.experts(x, matrices, self._routes(tokens))

    def _routes(self, tokens: int) -> routing.Routes:
        mixture = self._spec.mixture
        assert mixture is not None
        return routing.route(self._zeros(tokens, mixture.num_experts), mixture.experts_per_token, mixture.renormalized)

    def _embedding(self) -> Matrix:
        """Return a table of the right sort. It has one row, and is not read, as padding looks up nothing."""
        width = self._spec.hidden_size
        if scheme_for(self._spec, self._context.config.quantization, "embedding") is None:
            return Parameters(self._zeros(1, width), None)
        grid = QuantParams("int8", np.zeros((1, 1), np.float32), None, np.zeros(width, np.int32))
        return pack_matrices([np.zeros((1, width), np.uint8)], [grid], None, self._slots.tokens.device, False)

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self._ops.dtype, device=self._slots.tokens.device)
