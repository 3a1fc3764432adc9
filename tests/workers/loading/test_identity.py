"""A group serves one checkpoint, whatever happens to the files."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import PICKLED, SINGLE_FILE, index_checkpoint
from lockstep.workers.loading.hub import identify_weights, pin
from lockstep.workers.loading.opening import open_weights
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.quantization import disk_cache
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.sharding import plan_shards
from lockstep.workers.weights import dequantize
from tests import oracle
from tests.server import wait_for
from tests.workers import unchecked
from tests.workers.driving import request, worker_config
from tests.workers.loading.shards import read_shard
from tests.workers.loading.test_hub import NAME, OLD, hub  # noqa: F401 (a fixture)

REFUSAL = "not the checkpoint that the server started with"


@pytest.fixture
def model(nine_heads, tmp_path, monkeypatch):
    """Its file is padded, so that a sample of its pages would be a small part of it."""
    monkeypatch.setattr(disk_cache, "cache_root", lambda: tmp_path / "quantized")
    folder = shutil.copytree(nine_heads, tmp_path / "model")
    tensors = load_file(folder / SINGLE_FILE)
    save_file(tensors | {"padding": np.zeros(2**23, np.float32)}, folder / SINGLE_FILE)
    return folder


def edit(folder):
    """Negate one weight in place, and set the file's times back. A second call undoes it."""
    path, tensor = folder / SINGLE_FILE, index_checkpoint(folder)["model.layers.1.mlp.down_proj.weight"]
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(tensor.map().tobytes()) + 3)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0x80]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def identify(folder):
    return identify_weights(pin(str(folder)))


def opened(folder, config=None, **options):
    spec = read_spec(folder)
    config = config or worker_config(folder, weights=identify(folder), **options)
    return open_weights(config, spec, plan_shards(spec, 1)[0])


def test_one_bit_changes_the_identity_and_times_and_places_do_not(model, tmp_path):
    original = identify(model)
    edit(model)
    assert identify(model) != original
    edit(model)
    (model / SINGLE_FILE).touch()
    assert identify(model) == identify(shutil.copytree(model, tmp_path / "copy")) == original


@pytest.mark.parametrize("name", ["config.json", "quantize_config.json"])
def test_a_config_is_part_of_the_identity(model, name):
    original = identify(model)
    (model / name).write_text((model / "config.json").read_text().replace("{", '{"rope_theta": 5,', 1))
    assert identify(model) != original


def test_a_second_process_does_not_read_the_weights_again_and_a_cache_that_cannot_be_written_is_no_error(
    model, tmp_path
):
    program = (
        "import psutil, sys; from lockstep.workers.loading.hub import identify_weights, pin;"
        "read = lambda: psutil.Process().io_counters().read_chars; before = read();"
        "print(identify_weights(pin(sys.argv[1])), read() - before > 2**25)"
    )

    def run(cache):
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        return subprocess.check_output([sys.executable, "-c", program, model], env=environment, text=True).split()

    answers = [run(tmp_path), run(tmp_path), run(model / "config.json")]
    assert answers == [[identify(model), was_read] for was_read in ("True", "False", "True")]


def test_an_edit_during_a_load_is_refused_and_a_touch_is_not(model):
    weights = opened(model)
    (model / SINGLE_FILE).touch()
    weights.read("down", 0)
    edit(model)
    with pytest.raises(ModelError, match=REFUSAL):
        weights.read("down", 1)


def test_a_later_edit_does_not_reach_weights_that_have_been_read(model):
    values = opened(model).read("down", 1).values
    before = values.copy()
    edit(model)
    np.testing.assert_equal(values, before)


def test_the_quantized_cache_follows_the_bytes_and_keeps_nothing_of_an_edit_during_a_load(model):
    def first_weight():
        return dequantize(read_shard(model, quantization="int8")["down", 1, 0]).values[0, 0]

    original, weights = read_shard(model)["down", 1, 0].values[0, 0].item(), opened(model, quantization="int8")
    edit(model)
    with contextlib.suppress(ModelError):
        weights.read("down", 1)
    edit(model)
    assert first_weight() * original > 0
    edit(model)
    assert first_weight() * original < 0


def test_a_hub_model_is_identified_without_its_weights_and_a_node_whose_cache_differs_refuses(model, hub, tmp_path):  # noqa: F811
    unused_index = '{"weight_map": {"a": "part.bin"}}'
    hub.files = {"config.json": (model / "config.json").read_text(), PICKLED.index_file: unused_index}
    source = pin(NAME, download_dir=str(tmp_path / "hub"))
    (repository,) = (tmp_path / "hub").iterdir()
    checksum = hashlib.sha256((model / SINGLE_FILE).read_bytes()).hexdigest()
    (repository / "trees").mkdir()
    files = {SINGLE_FILE: {"lfs_sha256": checksum}, "part.bin": {"lfs_sha256": "0" * 64}}
    (repository / "trees" / f"{OLD}.json").write_text(json.dumps({"files": files}))
    config = WorkerConfig(source, 64, weights=identify_weights(source))
    assert hub.calls == 1
    snapshot = repository / "snapshots" / OLD
    shutil.copy(model / SINGLE_FILE, snapshot)
    opened(snapshot, config).read("down", 1)
    edit(snapshot)
    with pytest.raises(ModelError, match=f"{REFUSAL}.* hub cache"):
        opened(snapshot, config)


def test_the_real_hubs_checksums_give_the_identity_of_the_files(tmp_path):
    folder = oracle.model_folder(oracle.DISTILGPT2)
    repository = folder.parents[1]
    shutil.copytree(repository, tmp_path / repository.name, ignore=shutil.ignore_patterns("blobs", SINGLE_FILE))
    source = replace(pin(oracle.DISTILGPT2), download_dir=str(tmp_path))
    assert identify_weights(source) == identify(folder)
    assert not list(tmp_path.rglob(SINGLE_FILE))


def test_a_group_does_not_serve_with_a_replacement_rank_whose_file_has_changed(model):
    config = GroupConfig(
        worker_config(model, weights=identify(model), keep_memory=False, runner_cls=unchecked.NAME), size=2
    )
    with LocalGroup(config) as group:
        expected = group.generate([request("before", [1, 2, 3], 8, seed=1, logprobs=0)])
        edit(model)
        os.kill(group.status().ranks[0].pid, signal.SIGKILL)
        wait_for(lambda: len(group.status().incidents) > 1 or group.status().recoveries, "the replacement")
        assert (group.status().recoveries, REFUSAL in group.status().incidents[-1].cause) == (0, True)
        edit(model)
        assert group.generate([request("after", [1, 2, 3], 8, seed=1, logprobs=0)]) == expected
