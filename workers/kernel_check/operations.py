"""One check for each operation that a model uses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lockstep.workers.backends.harness import Harness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import Batch
from lockstep.workers.kernel_check.attention import attend, with_each_kind_of_layer
from lockstep.workers.kernel_check.comparison import Case, Check, compare_case
from lockstep.workers.kernel_check.random_weights import RandomWeights, noise
from lockstep.workers.kernel_check.sampling import sample
from lockstep.workers.kernel_check.sizes import sizes_for
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.loading.tensors import Array, stack
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import EXPERT_ROLES, layers_with, slice_weights

_ROWS = 5
_TOKENS_A_RANK = 131


def checks(context: RankContext) -> Iterator[Check]:
    spec, ranks = context.spec, context.placement.world_size

    def check(operation: str, case: Case, spec: ModelSpec = spec, **options: Any) -> Check:
        return Check(operation, partial(compare_case, case, replace(context, spec=spec), **options))

    yield check("embed", _embed, replace(spec, vocab_size=_TOKENS_A_RANK * ranks))
    yield check("add_norm", _add_norm)
    yield check("linear", _linear)
    yield check("attend", attend, with_each_kind_of_layer(context).spec, reads_cache=True)
    yield check("activate", _activate)
    if spec.parallel_residual:
        yield check("add", _add)
    if spec.mixture:
        inputs, outputs = sizes_for(context.config).expert_shape
        mixture = replace(spec.mixture, mlp_size=min(spec.mixture.mlp_size, outputs * ranks))
        smaller = replace(spec, hidden_size=min(spec.hidden_size, inputs), mixture=mixture)
        yield check("mix_experts", _mix_experts, smaller, roundings=3)
    if spec.logit_cap is not None:
        yield check("soft_cap", _soft_cap)
    yield check("sample", sample)
    if context.config.backend == "cpu" and ranks > 1:  # NCCL and gloo are tested between the real ranks as they join.
        from lockstep.workers.kernel_check.exchange import check_exchange

        yield Check("all_reduce", partial(check_exchange, context))


def _embed(harness: Harness, context: RankContext) -> list[Array]:
    ops, weights, length = harness.ops, RandomWeights(context), context.config.max_model_len
    table = ops.load_matrix(weights.read("embedding"))
    positions = ops.load_matrix(weights.read("positions")) if context.spec.rope_frequencies is None else None
    tokens = np.random.default_rng(0).integers(context.spec.vocab_size, size=length, dtype=np.int32)
    for slot in range(3):
        harness.admit(Admission(slot, np.roll(tokens, slot), length, SamplingParams(), None))
    harness.begin_step(Batch(*np.array([[2, 0, 1], [0, length - 1, length // 2 - 4], [3, 1, 8]], np.int32)))
    return harness.run(lambda: ops.embed(table, positions))


def _add_norm(harness: Harness, context: RankContext) -> list[Array]:
    ops, width = harness.ops, context.spec.hidden_size
    norm = ops.load_norm(RandomWeights(context).read("final_norm"))
    x, residual = abs(noise(0, _ROWS, width)), noise(1, _ROWS, width)  # The mean of `x` is not 0.
    return [
        *harness.run(lambda x: ops.add_norm(x, None, norm), x),
        *harness.run(lambda x, residual: ops.add_norm(x, residual, norm), x, residual),
    ]


def _linear(harness: Harness, context: RankContext) -> list[Array]:
    sizes, results = sizes_for(context.config), []
    for role, layer in _distinct_matrices(context):
        weight = RandomWeights(context, sizes.weights).read(role, layer)
        multiply = partial(harness.ops.linear, matrix=harness.ops.load_matrix(weight))
        x = noise(layer, max(sizes.rows), weight.values.shape[1])
        results += [harness.run(multiply, x[-rows:])[0] for rows in sizes.rows]
    return results


def _distinct_matrices(context: RankContext) -> list[tuple[str, int]]:
    """Return a role and a layer for each way in which the rank's matrices differ, but for their outputs."""
    spec, unmultiplied = context.spec, {"positions"} | (set() if context.spec.tied_embeddings else {"embedding"})
    distinct = {
        (scheme_for(spec, context.config.quantization, role, layer), part.ranges[1], part.has_bias): (role, layer)
        for role, part in slice_weights(spec, context.shard).items()
        if len(part.ranges) == 2 and role not in EXPERT_ROLES | unmultiplied
        for layer in layers_with(spec, role)
    }
    return list(distinct.values())


def _activate(harness: Harness, context: RankContext) -> list[Array]:
    spec, shard = context.spec, context.shard
    widths = {len(shard.mlp) if len(spec.expert_layers) < spec.num_layers else 0, len(shard.expert_mlp)} - {0}
    inputs = [noise(0, _ROWS, width * (1 + spec.gated_mlp), deviation=3) for width in sorted(widths)]
    return [harness.run(harness.ops.activate, x)[0] for x in inputs]


def _add(harness: Harness, context: RankContext) -> list[Array]:
    return harness.run(harness.ops.add, *(noise(seed, _ROWS, context.spec.hidden_size) for seed in range(2)))


def _mix_experts(harness: Harness, context: RankContext) -> list[Array]:
    ops, weights, mixture = harness.ops, RandomWeights(context), context.spec.mixture
    assert mixture is not None
    layer, experts = mixture.layers[-1], range(mixture.num_experts)
    mlp_in, mlp_out = (
        ops.load_experts(stack(*(weights.read(role, layer, expert) for role in roles)) for expert in experts)
        for roles in (("expert_gate", "expert_up"), ("expert_down",))
    )
    mix = partial(ops.mix_experts, mlp_in=mlp_in, mlp_out=mlp_out)
    return [
        harness.run(mix, noise(0, rows, context.spec.hidden_size), _router_logits(rows, len(experts)))[0]
        for rows in (1, _ROWS, context.config.max_num_batched_tokens)
    ]


def _router_logits(rows: int, experts: int) -> Array:
    """No two of a row are equal, even in bfloat16, as either expert would be a right choice then."""
    steps = (np.arange(experts, dtype=np.float32) - experts // 2) * 2.0 ** (2 - experts.bit_length())
    return np.random.default_rng(rows).permuted(np.tile(steps, (rows, 1)), axis=1)


def _soft_cap(harness: Harness, context: RankContext) -> list[Array]:
    cap = context.spec.logit_cap
    assert cap is not None
    return harness.run(partial(harness.ops.soft_cap, cap=cap), noise(0, _ROWS, len(context.shard.vocab), deviation=cap))
