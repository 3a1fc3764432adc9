"""One check for each operation that a model uses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lockstep.workers.backends.harness import Harness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import Batch
from lockstep.workers.decoder.trace import trace
from lockstep.workers.kernel_check.attention import mixer_case
from lockstep.workers.kernel_check.comparison import Case, Check, compare_case
from lockstep.workers.kernel_check.lora import lora_case
from lockstep.workers.kernel_check.random_weights import RandomWeights, exact_in_fp8, noise, traced_calls
from lockstep.workers.kernel_check.sampling import sample
from lockstep.workers.kernel_check.sizes import sizes_for
from lockstep.workers.layers.experts import EXPERT_ROLES, Experts
from lockstep.workers.layers.recurrent import CONVOLUTIONS
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.ops.experts import mix_experts
from lockstep.workers.ops.interface import AnyOperation
from lockstep.workers.ops.linear import Table, embed, linear, linear_by_head, linear_to_float32
from lockstep.workers.ops.span_norm import norm_spans
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import Array, Weight, stack

_ROWS = 5
_TOKENS_A_RANK = 131


def checks(context: RankContext) -> Iterator[Check]:
    """An operation that another one calls comes first, so that only the faulty one is replaced."""
    spec, config = context.spec, context.config
    calls = trace(spec, context.shard, config.max_model_len, RandomWeights(context))
    for operation in dict.fromkeys(call.operation for call in calls):
        if operation.name in config.kernels:
            yield Check(operation.name, partial(check_operation, operation))
    if config.enable_lora and "add_lora" in config.kernels:
        yield Check("add_lora", partial(compare_case, lora_case))
    if "sample" in config.kernels:
        yield Check("sample", partial(compare_case, sample))
    if "all_reduce" in config.kernels and context.shard.size > 1:  # NCCL and gloo are tested as the ranks join.
        from lockstep.workers.kernel_check.exchange import check_exchange

        yield Check("all_reduce", check_exchange)


def check_operation(operation: AnyOperation, context: RankContext, least_tolerance: float = 0.0) -> float:
    """An operation that takes a matrix or reads the step needs a case of its own."""
    spec, ranks = context.spec, context.shard.size

    def compare(case: Case, spec: ModelSpec = spec, **options: Any) -> float:
        return compare_case(case, replace(context, spec=spec), least_tolerance=least_tolerance, **options)

    if operation is embed:
        return compare(_embed, replace(spec, vocab_size=_TOKENS_A_RANK * ranks))
    if operation in (linear, linear_to_float32):
        return compare(partial(_linear, operation))
    if operation is linear_by_head:
        return compare(_linear_by_head)
    if operation.mixes_tokens:
        distinct = replace(spec, layers=tuple(spec.distinct_layers))
        return compare(partial(mixer_case, operation), distinct, reads_cache=True)
    if operation is mix_experts:
        return compare(_mix_experts, _with_smaller_experts(context), roundings=3)
    return compare(partial(_as_the_model_calls_it, operation))


def _as_the_model_calls_it(operation: AnyOperation, harness: Harness, context: RankContext) -> list[Array]:
    """The rows range from small to large, and their mean is not 0."""
    results, sizes = [], np.array([[0.25], [1], [2], [4], [32]], np.float32)
    if operation.reads_step:
        harness.begin_step(Batch(*np.array([[1, 0], [0, context.config.max_model_len - 3], [2, 3]], np.int32)))
    for call in traced_calls(harness, context, operation):
        inputs = [sizes * noise(seed, len(sizes), width, mean=0.5) for seed, width in enumerate(call.widths)]
        if operation is norm_spans:
            inputs[1:] = map(abs, inputs[1:])  # They are mean squares.
        results += harness.run(partial(call.run, harness.ops), *inputs)
    return results


def _embed(harness: Harness, context: RankContext) -> list[Array]:
    ops, weights, length = harness.ops, RandomWeights(context), context.config.max_model_len
    slices = ModelSlices(context.spec, context.shard)[0]
    table, positions = (
        Table(ops.load_matrix(weights.read(role), embed), slices[role].outputs.part) if role in slices else None
        for role in ("embedding", "positions")
    )
    assert table is not None
    tokens = np.random.default_rng(0).integers(context.spec.vocab_size, size=length, dtype=np.int32)
    for slot in range(3):
        harness.admit(Admission(slot, np.roll(tokens, slot), length, SamplingParams(), None))
    harness.begin_step(Batch(*np.array([[2, 0, 1], [0, length - 1, length // 2 - 4], [3, 1, 8]], np.int32)))
    return harness.run(lambda: ops.run(embed, table, context.spec.embedding_scale, positions))


def _linear(operation: AnyOperation, harness: Harness, context: RankContext) -> list[Array]:
    sizes, results = sizes_for(context.config), []
    routers = [(role, layer) for role, layer, _ in ModelSlices(context.spec, context.shard) if role == "router"]
    for role, layer in _distinct_matrices(context) if operation is linear else routers[:1]:
        weight = RandomWeights(context, sizes.weights).read(role, layer)
        multiply = partial(_multiply, operation, harness, harness.ops.load_matrix(weight, operation))
        x = noise(layer, max(sizes.rows), weight.values.shape[1])
        x = exact_in_fp8(x) if weight.quant is not None and weight.quant.kind == "fp8" else x
        results += [harness.run(multiply, x[-rows:])[0] for rows in sizes.rows]
    return results


def _linear_by_head(harness: Harness, context: RankContext) -> list[Array]:
    ops, results = harness.ops, []
    for call in dict.fromkeys(traced_calls(harness, context, linear_by_head)):
        width, shape, heads, outputs = call.arguments
        weights = (Weight(noise(head, outputs, shape.inputs, deviation=0.125), None) for head in range(heads))
        own = call._replace(arguments=(width, ops.load_experts(weights, heads, linear_by_head), heads, outputs))
        results += [harness.run(partial(own.run, ops), noise(0, rows, width))[0] for rows in (1, 33)]
    return results


def _multiply(operation: AnyOperation, harness: Harness, matrix: Any, x: Any) -> Any:
    return harness.ops.run(operation, x, matrix)


def _distinct_matrices(context: RankContext) -> list[tuple[str, int]]:
    """Return a role and a layer for each way in which the rank's matrices differ, but for their outputs."""
    spec, unmultiplied = context.spec, {"positions"} | (set() if context.spec.tied_embeddings else {"embedding"})
    distinct = {
        (scheme_for(spec, context.config.quantization, role, part, layer), part.inputs, part.has_bias): (role, layer)
        for role, layer, part in ModelSlices(spec, context.shard)
        if part.inputs and role not in unmultiplied.union(CONVOLUTIONS, EXPERT_ROLES)
    }
    return list(distinct.values())


def _with_smaller_experts(context: RankContext) -> ModelSpec:
    spec, (inputs, outputs) = context.spec, sizes_for(context.config).expert_shape
    layers = tuple(
        replace(
            layer, feed_forward=replace(sublayer, inner_size=min(sublayer.inner_size, outputs * context.shard.size))
        )
        if isinstance(sublayer := layer.feed_forward, Experts)
        else layer
        for layer in spec.layers
    )
    return replace(spec, hidden_size=min(spec.hidden_size, inputs), layers=layers)


def _mix_experts(harness: Harness, context: RankContext) -> list[Array]:
    kinds = {layer.feed_forward: index for layer, index in context.spec.distinct_layers.items()}
    mixtures = [(sublayer, index) for sublayer, index in kinds.items() if isinstance(sublayer, Experts)]
    return [result for sublayer, index in mixtures for result in _mix_in_layer(harness, context, sublayer, index)]


def _mix_in_layer(harness: Harness, context: RankContext, sublayer: Experts, layer: int) -> list[Array]:
    ops, weights, routing = harness.ops, RandomWeights(context), sublayer.routing_on(context.shard)
    count, held = routing.num_experts, routing.held
    if not held:
        return []
    gate_up, down = (
        ops.load_experts(
            (stack(*(weights.read(role, layer, expert) for role in roles)) for expert in held),
            len(held),
            mix_experts,
        )
        for roles in (sublayer.first_roles, ("expert_down",))
    )
    adjustments = np.stack([noise(1, count, deviation=0.1), 1 + noise(2, count, deviation=0.2)])
    how = (routing, sublayer.activation, sublayer.gated, ops.load_vector(adjustments, mix_experts))

    def mix(x: Any, scores: Any) -> Any:
        return ops.run(mix_experts, x, scores, gate_up, down, *how)

    return [
        harness.run(mix, noise(0, rows, context.spec.hidden_size), _router_logits(rows, count))[0]
        for rows in (1, _ROWS, context.config.max_num_batched_tokens)
    ]


def _router_logits(rows: int, experts: int) -> Array:
    """No two of a row are equal, even in bfloat16, as either expert would be a right choice then."""
    steps = (np.arange(experts, dtype=np.float32) - experts // 2) * 2.0 ** (2 - experts.bit_length())
    return np.random.default_rng(rows).permuted(np.tile(steps, (rows, 1)), axis=1)
