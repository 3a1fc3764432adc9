"""`lockstep plan` for a cluster's shape."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from lockstep.deploy.commands.cli import main
from lockstep.workers.decoder import trace
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.planning.network import count_traffic
from tests import oracle
from tests.deploy.shapes import LLAMA_70B, MIDDLING, MIXTURE
from tests.workers.driving import worker_config

EXAMPLE = Path(__file__).parents[2] / "helm" / "lockstep" / "examples" / "deepseek-v3.yaml"
SHORT_70B = LLAMA_70B | {"num_hidden_layers": 8, "hidden_size": 16384, "intermediate_size": 163840}
"""As large, and quicker to count."""


@pytest.fixture
def text(tmp_path, capsys):
    def run(config, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path), *flags.split()]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def plan(text):
    return lambda config, flags: json.loads(text(config, f"{flags} --json"))


def sizes(layout):
    return tuple(layout[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "data"))


def test_deepseek_on_two_nodes_gets_a_stage_on_each_as_in_the_charts_example(plan):
    report = plan(MIXTURE, "--nodes 2 --gpus-per-node 8 --gpu-memory 80GB")
    cluster, example = report.pop("cluster"), yaml.safe_load(EXAMPLE.read_text())["settings"]
    for name in ("tensor-parallel-size", "pipeline-parallel-size", "enable-expert-parallel"):
        assert report[name.replace("-", "_")] == example[name]
    assert (report["fits"], report["context"]) == (True, 163840)
    assert plan(MIXTURE, f"--gpu-memory 80GB {cluster['recommended']}") == report | {"cluster": None}
    traffic = {
        sizes(each): (each["network_bytes_per_token"], each["network_exchanges_per_step"])
        for each in cluster["layouts"]
    }
    assert traffic[8, 2, 1] == (7168 * 2, 1)
    assert traffic[16, 1, 1] == (2 * 123 * 7168 * 2, 123)


@pytest.mark.parametrize(
    ("config", "flags", "best"),
    [
        (MIDDLING, "--nodes 3 --gpus-per-node 2 --gpu-memory 24GiB", (1, 1, 6)),
        (SHORT_70B, "--nodes 2 --gpus-per-node 4 --gpu-memory 80GiB", (4, 1, 2)),
        (SHORT_70B, "--nodes 4 --gpus-per-node 1 --gpu-memory 80GiB", (1, 4, 1)),
        (SHORT_70B, "--nodes 100 --gpus-per-node 2 --gpu-memory 80GiB", (2, 2, 50)),
        (SHORT_70B, "--nodes 2 --gpus-per-node 4 --gpu-memory 80GiB -tp 3", (3, 1, 2)),
        (SHORT_70B, "--nodes 2 --gpus-per-node 4 --gpu-memory 80GiB -pp 2 -dp 1", (2, 2, 1)),
    ],
)
def test_the_best_layout_has_the_fewest_stages_and_ranks_that_leave_room_and_keeps_what_is_given(
    plan, config, flags, best
):
    assert sizes(plan(config, flags)["cluster"]["layouts"][0]) == best


def test_the_text_names_the_flags_and_the_traffic(text):
    lines = text(SHORT_70B, "--nodes 2 --gpus-per-node 2 --gpu-memory 80GiB").splitlines()
    assert "Recommended: --tensor-parallel-size 2 --pipeline-parallel-size 2" in lines
    assert "For each token, 32,768 bytes of hidden states cross the network." in lines


def test_a_cluster_that_is_too_small_gets_no_recommendation_and_is_told_what_it_lacks(text):
    said = text(SHORT_70B, "--gpus-per-node 2 --gpu-memory 48GiB")
    assert "Recommended" not in said and "The nearest is --tensor-parallel-size 2\n" in said
    assert re.search(r"  --pipeline-parallel-size 2  \(.*needs 4 GPUs\)", said) and "  --quantization int4\n" in said


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "nemotron_h", "gpt_neox"])
def test_the_exchanges_are_the_all_reduces_that_the_model_makes(tmp_path, monkeypatch, family):
    oracle.small_config(family).save_pretrained(tmp_path)
    worker, reduced = worker_config(tmp_path, load_format="dummy"), []
    spec = fetch_spec(worker.model)
    spec = replace(spec, layers=tuple(spec.distinct_layers))  # The trace runs one of each kind.
    monkeypatch.setattr(trace._Tracer, "all_reduce", lambda _, width: reduced.append(width) or width)
    trace.trace(spec, Shard(), 16, DummyWeights(spec, Shard()))
    assert count_traffic(spec, worker, [[0, 1]]).exchanges == reduced.count(spec.hidden_size) > 1
