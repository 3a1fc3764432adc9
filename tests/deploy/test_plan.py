"""`lockstep plan`, and the same check before loading."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from lockstep.deploy.commands.cli import main, parse_settings
from lockstep.deploy.config import machine
from lockstep.deploy.config.server import inspect_model
from lockstep.workers.errors import ModelError
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.memory.arena import Arena
from lockstep.workers.planning import footprint, rank_check
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.rank.runner import Runner
from lockstep.workers.watch import Watch
from tests import oracle
from tests.deploy.shapes import LLAMA_70B, MIDDLING
from tests.workers.driving import group_of, worker_config


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def folder_of(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return write


@pytest.fixture
def plan(folder_of, capsys):
    def run(config, flags=""):
        assert main(["plan", folder_of(config), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("family", oracle.SMALL_MODELS)
def test_the_parameter_count_is_that_of_transformers(plan, family):
    config = oracle.small_config(family)
    with torch.device("meta"):
        model = oracle.model_class(config).from_config(config)
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    assert plan(json.loads(config.to_json_string()))["parameters"] == sum(each.numel() for each in of_text)


def test_a_70b_in_int4_fits_four_24_gb_gpus(plan):
    report = plan(LLAMA_70B, "--gpu-memory 24GB -tp 4 --quantization int4 --max-model-len 32K")
    assert (report["parameters"], report["fits"], report["context"]) == (70_553_706_496, True, 32768)
    for rank in report["ranks"]:
        assert (rank["heads"], rank["kv_heads"]) == (16, 2)
        assert rank["kv_bytes"] == report["kv_tokens"] * 80 * 2 * 2 * 128 * 2
        assert rank["weight_bytes"] + rank["working_bytes"] + rank["kv_bytes"] == pytest.approx(0.9 * 24e9, rel=1e-3)
    assert report["concurrent_requests"][0] == {"tokens": 4096, "requests": report["kv_tokens"] // 4096}


@pytest.mark.parametrize(
    ("flags", "reason", "remedies"),
    [
        ("-tp 4", "32.86 GiB", ["--tensor-parallel-size 8", "--pipeline-parallel-size 2", "int8", "int4"]),
        ("-tp 4 -q int4 --max-model-len 128K", "not 131,072", ["--tensor", "--pipeline", "fp8", "--max-model-len"]),
    ],
)
def test_what_does_not_fit_gets_remedies_that_do(plan, flags, reason, remedies):
    report = plan(LLAMA_70B, f"--gpu-memory 24GiB {flags}")
    assert not report["fits"]
    assert reason in report["reason"]
    for expected, remedy in zip(remedies, report["remedies"], strict=True):
        assert expected in remedy["flags"]
        changed = plan(LLAMA_70B, f"--gpu-memory 24GiB {flags} {remedy['flags']}")
        assert (changed["fits"], changed["context"]) == (True, remedy["context"])


def test_stages_hold_every_layer_once_and_a_tied_embedding_twice(plan):
    config = MIDDLING | {"num_hidden_layers": 5, "tie_word_embeddings": True}
    whole, staged = (plan(config, f"--gpu-memory 24GiB -tp 2 -pp {stages}") for stages in (1, 3))
    assert [(rank["rank"], rank["stage"]) for rank in staged["ranks"]] == list(enumerate([0, 0, 1, 1, 2, 2]))
    assert (staged["tensor_parallel_size"], sum(staged["stage_layers"])) == (2, 5)

    def total(report, key):
        return sum(rank[key] for rank in report["ranks"])

    assert total(staged, "weight_bytes") - total(whole, "weight_bytes") == 3000 * 512 * 2
    assert total(staged, "kv_bytes") == total(whole, "kv_bytes")


def test_a_window_lets_more_long_requests_run_at_once(plan):
    flags = "--gpu-memory 80GiB -tp 4"
    full, windowed = (
        plan(LLAMA_70B | {"model_type": "mistral", "sliding_window": window}, flags)["concurrent_requests"][-1]
        for window in (None, 4096)
    )
    assert windowed["requests"] > 8 * full["requests"] > 0


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("mode", [None, "int8", "int4"])
@pytest.mark.parametrize("config", [MIDDLING, MIDDLING | {"model_type": "mixtral", "num_local_experts": 3}])
def test_the_planned_weights_are_within_a_twentieth_of_those_loaded(folder_of, config, mode, backend):
    worker = worker_config(folder_of(config), backend=backend, dtype="bfloat16", load_format="dummy", quantization=mode)
    runner = Runner(worker, Placement(1, 3, threads=1), Watch())
    planned, held = (
        footprint.weight_bytes(runner.context.spec, runner.context.shard, worker),
        runner.backend.weight_bytes,
    )
    runner.backend.close()
    print(f"planned over held: {planned / held:.4f}")
    assert planned == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "deepseek_v32", "gemma4_text"])
def test_the_planned_cache_is_what_a_rank_allocates(tmp_path, family):
    sizes = {"linear_value_head_dim": 32, "mamba_head_dim": 32}
    oracle.small_config(family, **sizes).save_pretrained(tmp_path)
    worker, held = worker_config(tmp_path, load_format="dummy"), []
    runner = Runner(worker, Placement(threads=1), Watch())
    with mock.patch.object(Arena, "zeros", lambda _, *kind: held.append(np.zeros(*kind)) or held[-1]):
        runner.backend.ops.allocate_caches(1000)
    runner.backend.close()
    planned = 1000 * footprint.block_bytes(runner.context.spec, Shard(), worker)
    assert planned == pytest.approx(sum(each.nbytes for each in held), rel=0.05)


def test_the_planned_pool_and_context_are_the_servers(plan, folder_of):
    config = MIDDLING | {"model_type": "gemma2", "sliding_window": 32, "head_dim": 16}
    report = plan(config, "--dtype float32 --kv-cache-memory-bytes 70K --max-num-batched-tokens 16")
    worker = worker_config(folder_of(config), load_format="dummy", max_model_len=256, max_num_batched_tokens=16)
    with group_of(1, replace(worker, kv_cache_memory_bytes=70 * 1024)) as group:
        status = group.status()
    assert (report["kv_blocks"], report["context"]) == (status.kv_blocks_total, status.max_model_len)
    assert report["context"] < 256


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        ({"model_type": "rwkv"}, "", "model_type 'rwkv' is not supported"),
        ({}, "--device cuda", "--gpu-memory 24GiB"),
        ({}, "--device cpu --gpu-memory 24GiB", "ask for CPUs"),
        ({}, "--gpu-memory 24GiB -tp auto", "give a number"),
        ({}, "-tp 65", "1 to 64"),
        ({}, "--nodes 2 --gpu-memory 24GiB", "--nodes needs --gpus-per-node"),
        ({}, "--gpus-per-node 8", "--gpu-memory 24GiB"),
        ({}, "--gpus-per-node 8 --device cpu", "--gpus-per-node plans for GPUs"),
        ({}, "--gpus-per-node 8 --gpu-memory 24GiB -tp 4 -pp 3", "12 ranks need 12 GPUs"),
        ({}, "--quantization awq", "not quantized"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_cause(folder_of, capsys, change, flags, reason):
    assert main(["plan", folder_of(LLAMA_70B | change), *flags.split()]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("size", ["24", "big", "0GiB"])
def test_a_memory_size_needs_a_unit(capsys, size):
    with pytest.raises(SystemExit):
        main(["plan", "model", "--gpu-memory", size])
    assert f"such as 24GiB, not '{size}'" in capsys.readouterr().err


def test_a_bare_config_file_is_planned_without_torch_or_ray(folder_of):
    script = "import sys; from lockstep.deploy.commands.cli import main; main(); "
    script += "assert not {'torch', 'ray', 'numba'} & set(sys.modules)"
    command = [sys.executable, "-c", script, "plan", f"{folder_of(LLAMA_70B)}/config.json", "--gpu-memory", "24GiB"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "It does not fit: the weights take 131.42 GiB of one GPU" in text
    assert "--quantization int4 --tensor-parallel-size 3" in text


def test_serve_refuses_weights_too_large_for_the_gpus_before_it_looks_for_them(folder_of, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 24564\necho 24564\necho 4096\necho 24564\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert machine.local_gpus() == (4, 24564 * 2**20)
    command = ["serve", folder_of(LLAMA_70B), "-tp", "4"]
    with pytest.raises(ModelError, match=r"32.86 GiB of each of 4 GPUs.* --quantization int8"):
        inspect_model(parse_settings(command), download_weights=True)
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        inspect_model(parse_settings([*command, "-q", "int4"]), download_weights=True)


def test_serve_refuses_weights_too_large_for_the_host(folder_of):
    settings = parse_settings(["serve", folder_of(LLAMA_70B | {"intermediate_size": 2**24}), "--load-format", "dummy"])
    with pytest.raises(ModelError, match=r"does not fit: .* of a host .* needs more memory"):
        inspect_model(settings, download_weights=True)


def test_a_rank_is_not_refused_for_what_another_stage_holds(folder_of, monkeypatch):
    worker = worker_config(folder_of(MIDDLING | {"num_hidden_layers": 5}), stage_layers=[4, 1])
    monkeypatch.setattr(rank_check, "memory_capacity_bytes", lambda: 10 * 2**20)
    spec = fetch_spec(worker.model)
    rank_check.require_rank_room(spec, worker, Placement(stage=1))
    with pytest.raises(ModelError, match="does not fit"):
        rank_check.require_rank_room(spec, worker, Placement(stage=0))


def test_a_rank_refuses_only_a_shard_larger_than_its_host(folder_of, monkeypatch):
    worker = worker_config(folder_of(MIDDLING), load_format="dummy")
    monkeypatch.setattr(rank_check, "memory_capacity_bytes", lambda: 10 * 2**20)
    with pytest.raises(ModelError, match=r"does not fit: the weights take 16\.\d MiB of a host that has 10\.0 MiB"):
        Runner(worker, Placement(threads=1), Watch())
    Runner(worker, Placement(0, 2, threads=1), Watch()).backend.close()
