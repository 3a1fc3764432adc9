"""The matmuls on packed weights and on experts, against the reference's on the same weights unpacked."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.workers.backends.cuda.kernels.routing import route
from lockstep.workers.kernel_check.random_weights import exact_in_fp8, noise
from lockstep.workers.layers.experts import Experts
from lockstep.workers.ops.experts import Routing, mix_experts
from lockstep.workers.ops.linear import linear
from lockstep.workers.protocol.tuning import ANY
from lockstep.workers.quantization.params import BITS, SCALE_DTYPES, Kind, QuantParams
from lockstep.workers.weights import Weight, dequantize
from tests.workers.backends.cuda.twins import LLAMA_LIKE, Twins, agree

_INPUTS, _OUTPUTS = 552, 70
"""Enough inputs to be split, and neither a whole number of tiles."""
_ROWS_ON_A_GPU = (1, 3, 20, 40, 256, 260)


class Coding(NamedTuple):
    kind: Kind
    groups: NDArray[np.int32]
    zero_points: bool = False
    scattered: bool = False


def in_groups(inputs: int, size: int | None = None, first: int = 0) -> NDArray[np.int32]:
    """Return the groups of a slice that starts `first` inputs into one."""
    return np.arange(first, first + inputs, dtype=np.int32) // (size or inputs)


def random_weight(
    outputs: int, inputs: int, coding: Coding | None, seed: int = 0, biased: bool = False, spread: float | None = None
) -> Weight:
    """Return weights that spread by about `spread`: by default, so that the outputs spread as the inputs do."""
    random, spread = np.random.default_rng(seed), spread or inputs**-0.5
    bias = random.standard_normal(outputs, np.float32) if biased else None
    if coding is None:
        return Weight(spread * random.standard_normal((outputs, inputs), np.float32), bias)
    levels, shape = 1 << BITS[coding.kind], (outputs, int(coding.groups.max()) + 1)
    qweight = random.integers(levels, size=(outputs, inputs), dtype=np.uint8)
    if coding.kind == "fp8":
        qweight[qweight % 128 == 127] = 0  # NaN.
    scales, global_scales = random.uniform(1, 3, shape) * spread / levels, None
    if coding.kind == "nvfp4":
        scales, global_scales = scales * 2**12, (random.uniform(1, 2, outputs) / 2**12).astype(np.float32)
    zeros = random.integers(levels, size=shape, dtype=np.uint8) if coding.zero_points else None
    groups = random.permutation(coding.groups) if coding.scattered else coding.groups
    return Weight(
        qweight, bias, QuantParams(coding.kind, scales.astype(SCALE_DTYPES[coding.kind]), zeros, groups, global_scales)
    )


def product(coding: Coding | None, device: torch.device, dtype: torch.dtype, rows: tuple[int, ...] = (3, 260)) -> float:
    """Few rows are split over their inputs, some more take the wide tile, and many go to cuBLAS."""
    twins = Twins(LLAMA_LIKE, device, dtype)
    weight = random_weight(_OUTPUTS, _INPUTS if coding is None else len(coding.groups), coding, biased=True)
    with twins.device.running():
        ours, theirs = twins.cuda.load_matrix(weight, linear), twins.reference.load_matrix(dequantize(weight), linear)
        inputs = [
            twins.noise(count, weight.values.shape[1]) for count in (_ROWS_ON_A_GPU if device.type == "cuda" else rows)
        ]
        return max(agree(twins.cuda.linear(x, ours), twins.reference.run(linear, x, theirs)) for x in inputs)


def fp8_product(coding: Coding, device: torch.device, dtype: torch.dtype) -> float:
    """The rows are exact in FP8, so the product that rounds them must equal the definition, which does not."""
    twins = Twins(LLAMA_LIKE, device, dtype, quantization="fp8")
    weight = random_weight(80, len(coding.groups), coding, biased=True)
    with twins.device.running():
        ours, theirs = twins.cuda.load_matrix(weight, linear), twins.reference.load_matrix(dequantize(weight), linear)
        inputs = [
            torch.from_numpy(exact_in_fp8(noise(0, count, len(coding.groups)))).to(device, dtype)
            for count in (_ROWS_ON_A_GPU if device.type == "cuda" else (3, 40, 68))
        ]
        return max(agree(twins.cuda.linear(x, ours), twins.reference.run(linear, x, theirs)) for x in inputs)


def fp8_experts(routing: Routing, device: torch.device, dtype: torch.dtype) -> float:
    """Each product by itself, on rows that are exact in FP8: one for each token, and one for each choice."""
    shapes = (96, 200), (200, 48)
    twins = Twins(LLAMA_LIKE, device, dtype, quantization="fp8")
    weights = [
        [random_weight(*shape, Coding("fp8", in_groups(shape[1], 128)), seed, True) for seed in routing.held]
        for shape in shapes
    ]
    with twins.device.running():
        routes, errors = route(twins.noise(9, 4), routing, torch.ones((2, 4), device=device)), []
        for each, rows in zip(weights, (9, 18), strict=True):
            x = torch.from_numpy(exact_in_fp8(noise(1, rows, each[0].values.shape[1]))).to(device, dtype)
            found = twins.cuda.matmuls.experts(x, twins.cuda.load_experts(each, len(each), mix_experts), routes)
            plain = torch.from_numpy(np.stack([dequantize(weight).values for weight in each])).to(device)
            by_choice = x.repeat_interleave(18 // rows, 0).float()
            biases, chosen = torch.tensor(np.stack([one.bias for one in each])).to(device), routes.chosen.ravel().long()
            expected = torch.einsum("coi,ci->co", plain[chosen], by_choice) + biases[chosen]
            errors.append(agree(found[chosen >= 0], expected[chosen >= 0]))
    return max(errors)


def invariant_product(coding: Coding | None, device: torch.device, dtype: torch.dtype) -> float:
    twins, weight = Twins(LLAMA_LIKE, device, dtype, deterministic=True), random_weight(150, 200, coding, biased=True)
    with twins.device.running():
        x, matrix = twins.noise(70, 200), twins.cuda.load_matrix(weight, linear)
        whole = twins.cuda.linear(x, matrix)
        for rows in (slice(0, 1), slice(61, 70)):
            torch.testing.assert_close(twins.cuda.linear(x[rows].clone(), matrix), whole[rows], atol=0, rtol=0)
        return agree(whole, twins.reference.run(linear, x, twins.reference.load_matrix(dequantize(weight), linear)))


def experts(
    routing: Routing,
    width: int,
    coding_of: Callable[[int], Coding | None],
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    hidden_size: int = 72,
    deterministic: bool = False,
    grouped_from_rows: int | None = None,
    biased: bool = False,
) -> float:
    """Scores tie, expert 1 is everyone's and expert 2 nobody's, and the last row is padding."""
    spec = LLAMA_LIKE.with_layers(feed_forward=Experts(routing, width, "silu"))
    twins = Twins(
        spec, device, dtype, deterministic=deterministic, tuning={ANY: {"grouped_from_rows": grouped_from_rows}}
    )
    count, how = routing.num_experts, (routing, "silu", True, torch.ones((2, routing.num_experts), device=device))
    weights = [
        [random_weight(outputs, inputs, coding_of(inputs), seed, biased) for seed in routing.held]
        for outputs, inputs in ((2 * width, hidden_size), (hidden_size, width))
    ]
    with twins.device.running():
        ours = [twins.cuda.load_experts(each, len(each), mix_experts) for each in weights]
        theirs = [twins.reference.load_experts(map(dequantize, each), len(each), mix_experts) for each in weights]
        x, scores = twins.noise(tokens + 1, hidden_size), twins.noise(tokens + 1, count).round()
        scores[:, 1], scores[:, 2] = 2, -9
        scores[-1] = torch.nan
        found = twins.cuda.mix_experts(x, scores, *ours, *how)
        assert bool(found[-1].isnan().all()), "a row whose scores are NaN came out finite"
        if deterministic:
            alone = twins.cuda.mix_experts(x[-2:-1].clone(), scores[-2:-1].clone(), *ours, *how)
            torch.testing.assert_close(alone, found[-2:-1], atol=0, rtol=0)
        return agree(found[:-1], twins.reference.run(mix_experts, x[:-1], scores[:-1], *theirs, *how))


_INT4 = Coding("int4", in_groups(_INPUTS, 32), zero_points=True)
_FEW, _UNNORMALIZED = (Routing(5, 2, True), 40), (Routing(4, 3, False), 48)
_SOME, _ONE = (Routing(7, 3, True).holding(range(1, 4)), 40), (Routing(5, 2, True).holding(range(1, 2)), 32)
"""Of a rank that holds whole experts."""

CASES: dict[str, Callable[[torch.device, torch.dtype], float]] = {
    "matmul, batch-invariant": partial(invariant_product, None),
    "matmul, int4, batch-invariant": partial(invariant_product, Coding("int4", in_groups(200, 128), True)),
    "matmul, int8 by rows": partial(product, Coding("int8", in_groups(_INPUTS))),
    "matmul, int8 in groups of 16": partial(product, Coding("int8", in_groups(72, 16), zero_points=True)),
    "matmul, int4 in groups of 32": partial(product, _INT4, rows=(3, 40, 260)),
    "matmul, int4 with a cut group": partial(product, Coding("int4", in_groups(264, 128, first=96))),
    "matmul, int4 in activation order": partial(product, Coding("int4", in_groups(256, 64), True, scattered=True)),
    "matmul, int4 in ragged groups": partial(product, Coding("int4", in_groups(101, 27, 5), True, scattered=True)),
    "matmul, fp8 in blocks": partial(product, Coding("fp8", in_groups(200, 128))),
    "matmul, mxfp4": partial(product, Coding("mxfp4", in_groups(96, 32)), rows=(3,)),
    "matmul, nvfp4": partial(product, Coding("nvfp4", in_groups(80, 16))),
    "matmul, nvfp4 with a cut group": partial(product, Coding("nvfp4", in_groups(75, 16, first=5)), rows=(3,)),
    "FP8 product, a scale for each token": partial(fp8_product, Coding("fp8", in_groups(560))),
    "FP8 product, in blocks": partial(fp8_product, Coding("fp8", in_groups(_INPUTS, 128))),
    "experts": partial(experts, *_FEW, lambda _: None, 19),
    "experts, grouped products": partial(experts, *_FEW, lambda _: None, 19, grouped_from_rows=1),
    "experts with biases": partial(experts, *_FEW, lambda _: None, 3, grouped_from_rows=1, biased=True),
    "experts, mxfp4 with biases": partial(experts, *_FEW, lambda n: Coding("mxfp4", in_groups(n, 32)), 3, biased=True),
    "experts, nvfp4": partial(experts, *_FEW, lambda n: Coding("nvfp4", in_groups(n, 16)), 3),
    "experts, FP8 products": partial(fp8_experts, Routing(4, 2, True)),
    "whole experts, split inputs": partial(experts, *_SOME, lambda _: None, 2, hidden_size=520),
    "whole experts, grouped products": partial(experts, *_SOME, lambda _: None, 5, grouped_from_rows=1),
    "whole experts, FP8 products": partial(fp8_experts, Routing(4, 2, True).holding(range(2, 4))),
    "a lone whole expert, mxfp4 with biases": partial(
        experts, *_ONE, lambda n: Coding("mxfp4", in_groups(n, 32)), 5, biased=True
    ),
    "experts, batch-invariant": partial(experts, *_UNNORMALIZED, lambda _: None, 5, deterministic=True),
    "experts, int4, many tokens": partial(
        experts, *_UNNORMALIZED, lambda n: Coding("int4", in_groups(n, 32), True), 70
    ),
    "experts, int8, one token": partial(experts, *_FEW, lambda n: Coding("int8", in_groups(n)), 1, hidden_size=520),
    "experts, each in its own activation order": partial(
        experts, *_FEW, lambda n: Coding("int4", in_groups(n, 16), True, scattered=True), 3
    ),
}
