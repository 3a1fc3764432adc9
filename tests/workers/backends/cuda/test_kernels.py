from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl

from lockstep.workers.backends.cuda.device import Interpreter
from lockstep.workers.backends.cuda.kernels import rowwise
from lockstep.workers.backends.cuda.kernels.fp8 import from_cache, to_cache
from lockstep.workers.backends.cuda.kernels.jit import jit
from lockstep.workers.backends.cuda.kernels.tiling import plan_attention
from lockstep.workers.ops.attention import Heads
from lockstep.workers.ops.experts import Routing, mix_experts
from lockstep.workers.protocol.sampling import MAX_LOGIT_BIASES, MAX_LOGPROBS, SamplingParams
from lockstep.workers.weights import dequantize
from tests.workers.backends.cuda.cases import CASES
from tests.workers.backends.cuda.matmul_cases import Coding, experts, in_groups, random_weight
from tests.workers.backends.cuda.offline import CHIPS
from tests.workers.backends.cuda.paged import PagedProblem
from tests.workers.backends.cuda.sampling_cases import RECIPES, compare_samples_of
from tests.workers.backends.cuda.twins import LLAMA_LIKE, Twins, agree

pytestmark = [pytest.mark.triton]

CPU = torch.device("cpu")
IN_FLOAT32 = [
    "cache write in fp8",
    "attention, head size 64, uneven",
    "attention, head size 256, soft cap",
    "ReLU",
    "matmul, int8 in groups of 16",
    "matmul, int4 in ragged groups",
    "experts, batch-invariant",
    "sampling and logprobs",
]
"""The cases that no whole model in `test_backend` meets, which also runs in float32."""


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_a_kernel_matches_the_reference_in_float32(name):
    """`gpu_check --device cpu`, which has its own test, runs every case in float16."""
    CASES[name](CPU, torch.float32)


@pytest.mark.parametrize("grouped_from_rows", [None, 1])
def test_no_kernel_writes_a_row_for_another_ranks_expert_or_reads_one_into_the_result(grouped_from_rows):
    """In this mode torch fills new memory with NaN."""
    how, written, activate = Routing(7, 3, True).holding(range(1, 3)), [], rowwise.activate

    def counting(x, *given):
        written.append(int((out := activate(torch.nan_to_num(x), *given)).isfinite().all(1).sum()))
        return out

    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(rowwise, "activate", counting):
            experts(
                how, 16, lambda _: None, 4, CPU, torch.float16, hidden_size=520, grouped_from_rows=grouped_from_rows
            )
    finally:
        torch.use_deterministic_algorithms(False)
    assert written == [4], "each token chooses one of the rank's experts"


@pytest.mark.parametrize("capability", [80, 86])
def test_attention_is_right_in_the_tilings_of_older_chips(capability):
    plan = plan_attention(Heads(7, 1, 96, group=7), 2, CHIPS[capability], invariant=False)
    problem = PagedProblem(replace(plan, native_fp8=False), [(70, 41), (300, 1)], CPU, torch.float16, block_size=5)
    agree(problem.run(), problem.expected())


@pytest.mark.parametrize("window", [None, 1, 300])
def test_a_decode_of_more_parts_than_are_merged_at_once_is_right(window):
    plan = replace(plan_attention(Heads(2, 1, 16, group=2), 2, Interpreter.chip, False), extra_tiles=64)
    problem = PagedProblem(plan, [(4500, 2), (3, 1)], CPU, torch.float16, window=window)
    assert window or problem.tiles.merges[0, 0] > 32
    agree(problem.run(), problem.expected())


def test_flash_attention_reads_nothing_behind_the_window():
    plan = plan_attention(Heads(4, 2, 24, group=2), 2, Interpreter.chip, False)
    problem = PagedProblem(plan, [(70, 41), (0, 12)], CPU, torch.float16, window=20, block_size=5)
    agree(problem.by_flash()(), problem.expected())


def test_invariant_attention_gives_a_row_the_same_bits_however_its_sequence_is_cut():
    plan = plan_attention(Heads(4, 1, 32, group=4), 2, Interpreter.chip, invariant=True)
    whole = PagedProblem(plan, [(0, 150)], CPU, torch.float16)
    rows = whole.run()
    for start, count in [(149, 1), (63, 1), (59, 30)]:
        part = PagedProblem(plan, [(start, count)], CPU, torch.float16)
        part.cache, part.table, part.qkv = whole.cache, whole.table, whole.qkv[start : start + count]
        assert torch.equal(part.run(), rows[start : start + count])


@pytest.mark.parametrize("kinds", [(None, "int4"), ("int8", None), ("int8", "int4")])
def test_experts_that_differ_in_kind_are_held_unpacked(kinds):
    twins = Twins(LLAMA_LIKE, CPU, torch.float32)
    weights = [random_weight(8, 32, kind and Coding(kind, in_groups(32))) for kind in kinds]
    held = twins.cuda.load_experts(iter(weights), 2, mix_experts).weight
    assert np.array_equal(held, [dequantize(weight).values for weight in weights])


@jit
def round_trip(values, cache, back, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    stored = to_cache(tl.load(values + at), cache)
    tl.store(cache + at, stored)
    tl.store(back + at, from_cache(stored, tl.float16, False))


def test_every_float16_is_cached_as_the_fp8_that_torch_rounds_it_to():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).nan_to_num()
    cache, back = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    round_trip[(1,)](values, cache, back, len(values))
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(cache, expected.view(torch.uint8))
    assert torch.equal(back, expected.half())


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("spacing", [2**-20, 1.0], ids=["distinct", "tied"])
def test_sampling_gives_the_reference_tokens_over_many_seeds(spacing):
    recipes = [replace(recipe, seed=2**64 - 1 - seed, choice=seed % 3) for seed in range(6) for recipe in RECIPES]
    compare_samples_of((2 * noise(len(recipes), 257) / spacing).round() * spacing, recipes)


@pytest.mark.parametrize("widths", [[2100, 1], [33, 0, 700, 5, 64]], ids=str)
def test_sampling_gives_the_reference_tokens_however_the_vocabulary_is_split(widths):
    recipes = [replace(recipe, seed=seed) for seed in range(2) for recipe in RECIPES]
    allowed = np.random.default_rng(0).random((len(recipes), sum(widths))) < 0.5
    compare_samples_of((8 * noise(*allowed.shape)).round() / 4, recipes, allowed=allowed, widths=widths)


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_a_step_that_skips_the_kernels_that_it_does_not_need_gives_the_reference_tokens(recipe):
    compare_samples_of(3 * noise(2, 300), [replace(recipe, seed=seed) for seed in range(2)], widths=[160, 140])


def test_top_p_finds_its_winner_far_down_the_list_of_contenders():
    """Nearly flat logits have the most contenders, and a small top-p cuts most of them."""
    recipes = [SamplingParams(top_p=top_p, seed=seed) for top_p in (0.3, 0.01, 0.001) for seed in range(4)]
    compare_samples_of(0.01 * noise(len(recipes), 6000), recipes, widths=[3000, 3000])


def test_sampling_gives_the_reference_tokens_at_the_edges_of_its_parameters():
    edges = [
        SamplingParams(top_k=1),
        SamplingParams(top_k=1499),
        SamplingParams(top_k=10**6),
        SamplingParams(min_p=1.0),
        SamplingParams(top_p=1e-60),
        SamplingParams(temperature=1e-5, top_k=3),
        SamplingParams(temperature=1e6, top_p=0.5),
        SamplingParams(repetition_penalty=1e-38, top_k=2),
        SamplingParams(repetition_penalty=1e38),
        SamplingParams(logit_bias={token: token / 20 for token in range(MAX_LOGIT_BIASES)}),
        SamplingParams(logprobs=MAX_LOGPROBS),
    ]
    compare_samples_of(3 * noise(len(edges), 1500), edges)


def test_a_mask_outranks_biases_and_penalties_and_may_leave_fewer_tokens_than_top_k():
    recipes = [*RECIPES, SamplingParams(logit_bias={0: 100.0}), SamplingParams(repetition_penalty=1e38, top_k=2)]
    allowed = np.zeros((len(recipes), 257), bool)
    allowed[:, [31, 32, 256]] = True
    compare_samples_of(noise(*allowed.shape), recipes, allowed=allowed)


def test_equal_logits_are_ranked_by_id_and_all_stay_in_the_race():
    recipes = [SamplingParams(temperature=0, logprobs=4), SamplingParams(top_k=2), SamplingParams(top_p=0.1)]
    compare_samples_of(torch.zeros(len(recipes), 9000), recipes)


def test_a_logprob_is_finite_however_far_apart_the_logits_are():
    compare_samples_of(torch.tensor([[3e38, -3e38, 0.0]]), [SamplingParams(temperature=0, logprobs=3)])


def test_a_scored_row_reports_its_known_token():
    compare_samples_of(noise(3, 300), [SamplingParams(logprobs=2)] * 3, scored=True)
