"""Whole experts to a rank."""

import os
import shutil
import signal
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lockstep.cluster.controller.local import Generation
from lockstep.workers.backends.cpu.ops import CpuOps
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.errors import ModelError
from lockstep.workers.kernel_check.child import run_checks
from lockstep.workers.kernel_check.sizes import check_context
from lockstep.workers.layers.experts import EXPERT_ROLES
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading import quantizing
from lockstep.workers.loading.checkpoint import SINGLE_FILE
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.planning.footprint import weight_bytes
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.quantization import disk_cache
from lockstep.workers.rank.runner import Runner
from lockstep.workers.specs.sharding import ModelSlices, most_ranks
from lockstep.workers.watch import Watch
from tests import oracle, peft_oracle
from tests.workers import unchecked
from tests.workers.accuracy import FLOAT32_TOLERANCE, largest_error, measure, random_prompts, scoring_requests
from tests.workers.adapters.driving import error_from_peft
from tests.workers.drafting.heads import ModelWithHead
from tests.workers.drafting.watching import WatchedRanks, drafting_config
from tests.workers.driving import group_of, request, worker_config
from tests.workers.loading.packers import Awq, CompressedInt4, Fp8, Gptq, ModelOptNvfp4, save_packed
from tests.workers.thread_ranks import ThreadRanks
from tests.workers.thread_stages import ThreadStages

PROMPTS = random_prompts(211, (1, 19))


def with_whole_experts(worker):
    return replace(worker, model=replace(worker.model, expert_parallel=True))


def parallel_config(model, **options):
    return with_whole_experts(worker_config(model, **options))


def held_by(ranks):
    """Count each rank's experts in the last layer that has any."""
    return [len(each.context.spec.experts[-1].routing_on(each.context.shard).held) for each in ranks.runners]


def test_seven_experts_on_three_real_ranks_match_transformers_and_outlive_a_kill(small_model):
    model, asked = small_model("qwen3_moe"), scoring_requests(PROMPTS[1:], 100)
    with group_of(3, parallel_config(model, runner_cls=unchecked.NAME)) as group:
        undisturbed, disturbed = group.generate(asked), Generation()
        for count, output in enumerate(group.stream(asked)):
            disturbed.add(output)
            if count == 1:
                os.kill(group.status().ranks[1].pid, signal.SIGKILL)
        assert group.status().recoveries == 1
    assert [disturbed] == undisturbed
    print(f"largest logprob error: {(error := largest_error(model, asked, undisturbed)):.2g}")
    assert error < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "backend", "held"),
    [
        ("qwen3_5_moe_text", "reference", [3, 2, 2]),
        ("deepseek_v3", "cpu", [3, 3, 2, 2, 2]),  # Its groups are of three.
        ("nemotron_h", "cpu", [6, 6]),
        ("gemma4_text", "cpu", [3, 2, 2]),
        ("gpt_oss", "cpu", [1, 1, 1, 1, 1, 0]),
        ("gpt_oss", "reference", [3, 2]),
    ],
)
def test_a_family_matches_transformers(small_model, family, backend, held):
    model = small_model(family)
    with ThreadRanks(len(held), parallel_config(model, backend=backend)) as ranks:
        assert held_by(ranks) == held
        assert measure(ranks, model, PROMPTS, max_tokens=2) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "per_token"), [("gemma4_text", "top_k_experts"), ("qwen3_5_moe_text", "num_experts_per_tok")]
)
def test_a_rank_without_experts_still_has_its_slice_of_the_shared_one(tmp_path, family, per_token):
    model = oracle.save_random(tmp_path, family, num_experts=2, **{per_token: 1})
    with ThreadRanks(3, parallel_config(model)) as ranks:
        assert held_by(ranks) == [1, 1, 0]
        assert measure(ranks, model, PROMPTS, max_tokens=2) < FLOAT32_TOLERANCE


def test_two_stages_of_two_ranks_with_whole_experts_match_transformers(small_model):
    model = small_model("gpt_oss")
    with ThreadStages([1, 1], 2, parallel_config(model)) as stages:
        assert measure(stages, model, PROMPTS, max_tokens=2) < FLOAT32_TOLERANCE


def test_a_request_has_the_same_bits_alone_and_in_a_batch(small_model):
    asked = scoring_requests(PROMPTS, 4)
    with ThreadRanks(3, parallel_config(small_model("qwen3_moe"), dtype="auto")) as ranks:
        assert ranks.generate(asked) == [ranks.generate([each])[0] for each in asked]


@pytest.mark.parametrize(
    "packer",
    [Awq(), Gptq(desc_act=True), CompressedInt4(), Fp8(block=(16, 8)), ModelOptNvfp4()],
    ids=["awq", "gptq", "compressed", "fp8", "nvfp4"],
)
def test_quantized_experts_match_their_dequantized_weights(small_model, tmp_path, packer):
    packed, dequantized = save_packed(small_model("qwen3_moe"), tmp_path, packer)
    with ThreadRanks(3, parallel_config(packed)) as ranks:
        assert measure(ranks, dequantized, PROMPTS[1:], max_tokens=1) < FLOAT32_TOLERANCE


def test_experts_quantized_at_load_are_those_of_a_lone_rank_and_share_its_disk_cache(
    small_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk_cache, "cache_root", lambda: tmp_path)
    model, asked = small_model("qwen3_moe"), scoring_requests(PROMPTS[1:], 2)
    with ThreadRanks(3, parallel_config(model, quantization="int4")) as ranks:
        (found,) = ranks.generate(asked)
    shapes, quantize = set(), quantizing.quantize
    monkeypatch.setattr(
        quantizing, "quantize", lambda values, scheme: shapes.add(values.shape) or quantize(values, scheme)
    )
    with ThreadRanks(1, worker_config(model, quantization="int4")) as rank:
        assert shapes and not shapes & {(23, 60), (60, 23)}
    monkeypatch.setattr(disk_cache, "cache_root", lambda: tmp_path / "empty")
    with ThreadRanks(1, worker_config(model, quantization="int4")) as rank:
        (expected,) = rank.generate(asked)
    assert shapes >= {(23, 60), (60, 23)}
    logprobs = [[each.logprob for each in generation.logprobs] for generation in (found, expected)]
    np.testing.assert_allclose(*logprobs, atol=FLOAT32_TOLERANCE, rtol=0)


def test_a_rank_needs_no_other_ranks_experts_in_the_checkpoint(small_model, tmp_path):
    model = shutil.copytree(small_model("qwen3_moe"), tmp_path / "model")
    others = tuple(f".experts.{expert}." for expert in (0, 1, 2, 5, 6))
    tensors = load_file(model / SINGLE_FILE)
    save_file({name: each for name, each in tensors.items() if not any(map(name.count, others))}, model / SINGLE_FILE)
    Runner(parallel_config(model), Placement(1, 3, threads=1), Watch()).backend.close()
    with pytest.raises(ModelError, match=r"has no tensor .*experts\.5\."):
        Runner(parallel_config(model), Placement(2, 3, threads=1), Watch())


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("size", [1, 3, 6])
def test_each_experts_weights_and_biases_are_on_just_one_rank(small_model, family, size):
    spec = fetch_spec(parallel_config(small_model(family)).model)

    def experts_on(shard):
        slices = [(role, layer, part) for role, layer, part in ModelSlices(spec, shard) if role in EXPERT_ROLES]
        return [(role, layer, expert, part.size) for role, layer, part in slices for expert in part.held_experts]

    assert sorted(each for rank in range(size) for each in experts_on(Shard(rank, size))) == sorted(experts_on(Shard()))


def test_narrow_experts_limit_the_ranks_only_when_they_are_sliced(tmp_path):
    oracle.small_config("qwen3_moe", moe_intermediate_size=2).save_pretrained(tmp_path)
    assert [most_ranks(fetch_spec(config(tmp_path).model)) for config in (worker_config, parallel_config)] == [2, 6]


@pytest.mark.parametrize(("rank", "size", "mode"), [(0, 2, None), (1, 2, "int4"), (3, 4, None)])
def test_the_planned_weights_are_those_that_a_rank_loads(tmp_path, rank, size, mode):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "num_local_experts": 3}
    oracle.small_config("mixtral", **sizes).save_pretrained(tmp_path)
    worker = parallel_config(tmp_path, backend="reference", dtype="bfloat16", load_format="dummy", quantization=mode)
    runner = Runner(worker, Placement(rank, size, threads=1), Watch())
    planned = weight_bytes(runner.context.spec, runner.context.shard, worker)
    assert planned == pytest.approx(runner.backend.weight_bytes, rel=0.05)
    runner.backend.close()


def test_adapters_match_peft(small_model, tmp_path):
    base = small_model("deepseek_v3")
    adapter = peft_oracle.save_adapter(tmp_path, base, target_modules=["q_b_proj", "o_proj"])
    with ThreadRanks(3, parallel_config(base, enable_lora=True)) as ranks:
        assert error_from_peft(ranks, base, [adapter, None], max_tokens=2) < FLOAT32_TOLERANCE


def test_an_mtp_head_with_whole_experts_drafts_as_the_head_in_torch(tmp_path):
    reference = ModelWithHead(tmp_path, "glm4_moe")
    with WatchedRanks(3, with_whole_experts(drafting_config(tmp_path))) as ranks:
        ranks.generate([request("a", PROMPTS[1], 7, temperature=0)])
    assert [each.tokens for each in ranks.drafts] == [reference.draft(a, len(b)) for a, b, _ in ranks.drafts] != []


def test_a_draft_model_with_whole_experts_agrees_with_itself_in_slices(small_model):
    worker = drafting_config(small_model("qwen3_moe"), small_model("qwen3_moe"))
    with WatchedRanks(3, replace(worker, drafter=with_whole_experts(worker.drafter))) as ranks:
        ranks.generate([request("a", PROMPTS[1], 12, temperature=0)])
    assert ranks.acceptance == 1


@pytest.mark.parametrize(("rank", "operation"), [(1, "mix_experts"), (5, "zeros_like")])
def test_the_kernel_check_covers_the_ranks_own_experts_or_its_lack_of_them(small_model, monkeypatch, rank, operation):
    worker = parallel_config(small_model("mixtral"), dtype="auto", failed_operations=["all_reduce", "attend", "sample"])
    context = check_context(RankContext(worker, Placement(rank, 6, threads=1), fetch_spec(worker.model), Watch()))

    def failures():
        events = []
        run_checks(context, lambda *event: events.append(event))
        return [begun for (_, begun), (event, _) in pairwise(events) if event == "failed"]

    assert failures() == []
    real = CpuOps.mix_experts

    def as_the_first_rank(*given):
        return real(*given[:5], given[5].holding(range(1)), *given[6:])

    monkeypatch.setattr(CpuOps, "mix_experts", as_the_first_rank)
    monkeypatch.setattr(CpuOps, "zeros_like", lambda self, x: x)
    assert failures() == [operation]
