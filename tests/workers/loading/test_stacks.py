"""Quantized experts that share one tensor."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import SINGLE_FILE
from lockstep.workers.weights import dequantize
from tests import oracle
from tests.workers.accuracy import FLOAT32_TOLERANCE, measure, random_prompts
from tests.workers.driving import worker_config
from tests.workers.loading.packers import Fp8, ModelOptNvfp4, declare, save_packed
from tests.workers.loading.shards import assert_held_as_foretold, read_shard, rewrite
from tests.workers.test_expert_parallel import parallel_config
from tests.workers.thread_ranks import ThreadRanks

EXPERTS = "model.layers.3.mlp.experts"
"""Of `mixture`."""


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """In MXFP4, and as transformers unpacks that. On 2 and 4 ranks a shard's edge cuts a group."""
    folder, random = tmp_path_factory.mktemp("gpt_oss"), torch.Generator().manual_seed(0)
    plain = oracle.save_random(folder / "plain", "gpt_oss", hidden_size=64, intermediate_size=96)
    packed, floats = shutil.copytree(plain, folder / "packed"), load_file(plain / SINGLE_FILE)
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], generator=random, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, packed / SINGLE_FILE)
    save_file(floats, plain / SINGLE_FILE)
    declare(packed, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]})
    return packed, plain


@pytest.mark.parametrize(("backend", "size"), [("reference", 2), ("cpu", 1), ("cpu", 3), ("cpu", 4)])
def test_gpt_oss_in_mxfp4_matches_transformers(gpt_oss, backend, size):
    packed, plain = gpt_oss
    with ThreadRanks(size, worker_config(packed, backend=backend, quantization="mxfp4")) as ranks:
        assert measure(ranks, plain, random_prompts(211, (19,)), max_tokens=2) < FLOAT32_TOLERANCE


def test_whole_experts_in_mxfp4_match_transformers(gpt_oss):
    packed, plain = gpt_oss
    with ThreadRanks(3, parallel_config(packed)) as ranks:
        assert measure(ranks, plain, random_prompts(211, (19,)), max_tokens=2) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_mxfp4_experts_stay_packed_as_the_config_foretells(gpt_oss, load_format):
    assert read_shard(gpt_oss[0], load_format=load_format)["expert_up", 1, 1].quant.kind == "mxfp4"
    assert_held_as_foretold(gpt_oss[0], load_format=load_format)


@pytest.mark.parametrize(
    ("suffix", "spoil", "reason"),
    [
        ("blocks", lambda blocks: blocks[:, :, 1:].clone(), r"blocks has shape \(5, 192, 16\), but .* \(5, 192, 32\)"),
        ("scales", lambda scales: scales[1:], r"scales has shape \(4, 192, 2\), which does not suit"),
        ("scales", lambda _: None, "no tensor .*gate_proj.weight_scale"),
        ("bias", lambda bias: bias[:, 1:].clone(), r"bias has shape \(5, 191\)"),
    ],
)
def test_a_stack_that_belies_the_config_is_refused_by_name(gpt_oss, tmp_path, suffix, spoil, reason):
    folder = shutil.copytree(gpt_oss[0], tmp_path / "model")
    rewrite(folder, f"model.layers.0.mlp.experts.gate_up_proj_{suffix}", spoil)
    with pytest.raises(ModelError, match=reason):
        read_shard(folder)


def test_a_quantized_stack_needs_a_quantization_config(gpt_oss, tmp_path):
    declare(folder := shutil.copytree(gpt_oss[0], tmp_path / "model"), None)
    with pytest.raises(ModelError, match="gate_up_proj_blocks is stored as U8, but no quantization_config says how"):
        read_shard(folder)


def stack_experts(folder, endings, transposed):
    """`endings` has what follows a stack's name, for each tensor of a lone matrix."""
    tensors = load_file(folder / SINGLE_FILE)
    count = sum(name.startswith(EXPERTS) and name.endswith("down_proj.weight") for name in tensors)
    for roles in (("gate", "up"), ("down",)):
        for suffix, ending in endings.items():
            parts = [tensors.pop(f"{EXPERTS}.{each}.{role}_proj.{suffix}") for each in range(count) for role in roles]
            whole = torch.stack(parts).reshape(count, -1, *parts[0].shape[1:])
            whole = whole.mT.contiguous() if transposed and whole.ndim == 3 else whole
            tensors[f"{EXPERTS}.{'_'.join(roles)}_proj{ending}"] = whole
    save_file(tensors, folder / SINGLE_FILE)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return oracle.save_random(tmp_path_factory.mktemp("mixture"), "qwen3_moe", moe_intermediate_size=24)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("packer", "endings"),
    [
        (Fp8(block=(8, 16)), {"weight_scale_inv": "_scale_inv"}),
        (Fp8(per_channel=True), {"weight_scale": "_scale"}),
        (ModelOptNvfp4(), {"weight_scale": "_weight_scale", "weight_scale_2": "_weight_scale_2"}),
    ],
    ids=["fp8 in blocks", "fp8 by output", "nvfp4"],
)
def test_stacked_experts_read_as_they_would_one_by_one(mixture, tmp_path, packer, endings, transposed):
    packed, plain = save_packed(mixture, tmp_path, packer)
    stack_experts(packed, endings | {"weight": ""}, transposed)
    got, wanted = read_shard(packed, 1, 2), read_shard(plain, 1, 2)
    assert got["expert_down", 3, 1].quant
    for place, weight in wanted.items():
        np.testing.assert_array_equal(dequantize(got[place]).values, weight.values)


def test_blocks_that_span_gate_and_up_are_refused(mixture, tmp_path):
    packed, _ = save_packed(mixture, tmp_path, Fp8(block=(14, 16)))
    stack_experts(packed, {"weight": "", "weight_scale_inv": "_scale_inv"}, transposed=False)
    with pytest.raises(ModelError, match="span two projections"):
        read_shard(packed)
