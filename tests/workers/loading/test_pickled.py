"""Checkpoints from `torch.save`."""

import json
import shutil
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import PICKLED, SINGLE_FILE, index_checkpoint
from lockstep.workers.weights import DTYPES, convert
from tests.workers.loading.shards import read_shard

BOTH_CONTAINERS = pytest.mark.parametrize("zipped", [True, False])


def save(state, path, zipped=True):
    torch.save(state, path, _use_new_zipfile_serialization=zipped)


@pytest.fixture
def folder(nine_heads, tmp_path):
    """Holds a config and a leftover, and no weights yet."""
    shutil.copy(nine_heads / "config.json", tmp_path)
    save(ValueError("not weights"), tmp_path / "training_args.bin")
    return tmp_path


@BOTH_CONTAINERS
def test_a_bin_file_gives_the_weights_that_safetensors_do(nine_heads, folder, zipped):
    state = OrderedDict(load_file(nine_heads / SINGLE_FILE))
    state._metadata = OrderedDict(model={"version": 1})
    save(state, folder / PICKLED.single_file, zipped)
    np.testing.assert_equal(read_shard(folder, 1, 2), read_shard(nine_heads, 1, 2))


def test_bin_files_may_have_an_index(nine_heads, folder):
    state = load_file(nine_heads / SINGLE_FILE)
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / PICKLED.index_file).write_text(json.dumps({"weight_map": files}))
    np.testing.assert_equal(read_shard(folder), read_shard(nine_heads))


@BOTH_CONTAINERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_views_parameters_and_shared_storage_are_read_as_torch_reads_them(folder, dtype, zipped):
    base = torch.randn(6, 10, generator=torch.Generator().manual_seed(0)).to(dtype)
    state = {"whole": base, "turned": base.T, "part": base[2:, 1::3], "parameter": torch.nn.Parameter(-base)}
    save({"mask": torch.ones(3, dtype=torch.bool), "step": 3} | state, folder / PICKLED.single_file, zipped)
    tensors = index_checkpoint(folder)
    for name, tensor in state.items():
        np.testing.assert_array_equal(convert(tensors[name].map(), DTYPES["float32"]), tensor.detach().float())


def test_the_load_format_chooses_between_files_that_lie_together(nine_heads, folder):
    save({"only in the bin": torch.ones(1)}, folder / PICKLED.single_file)
    with pytest.raises(ModelError, match=f"{SINGLE_FILE} is missing: with --load-format safetensors"):
        index_checkpoint(folder, "safetensors")
    shutil.copy(nine_heads / SINGLE_FILE, folder)
    assert "lm_head.weight" in index_checkpoint(folder)
    assert list(index_checkpoint(folder, "pt")) == ["only in the bin"]


@BOTH_CONTAINERS
def test_a_pickle_that_calls_anything_else_is_refused_and_not_run(folder, zipped):
    class Copier:
        def __reduce__(self):
            return shutil.copy, (str(folder / "config.json"), str(folder / "ran"))

    save({"weight": Copier()}, folder / PICKLED.single_file, zipped)
    with pytest.raises(ModelError, match=r"holds more than weights, as it refers to shutil\.copy"):
        index_checkpoint(folder)
    assert not (folder / "ran").exists()


@BOTH_CONTAINERS
@pytest.mark.parametrize("kept", [0, 5, 200, -30])
def test_a_cut_file_is_refused_by_name(folder, zipped, kept):
    path = folder / PICKLED.single_file
    save({"weight": torch.ones(99)}, path, zipped)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{PICKLED.single_file} is cut short"):
        index_checkpoint(folder)


def test_a_clone_without_git_lfs_is_told_what_to_run(folder):
    (folder / PICKLED.single_file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        index_checkpoint(folder)


def test_only_a_bin_file_needs_torch_to_be_read(folder):
    save_file({"weight": torch.ones(2)}, folder / SINGLE_FILE)
    program = (
        "import pathlib, sys, lockstep.workers.loading.opening; "
        "from lockstep.workers.loading.checkpoint import index_checkpoint; "
        "print(index_checkpoint(pathlib.Path(sys.argv[1]))['weight'].map(), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, folder], text=True) == "[1. 1.] False\n"
