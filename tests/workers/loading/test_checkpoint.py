"""Checkpoints in their layouts, whole and damaged."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from lockstep.cluster.controller.controller import StartupError
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import INDEX_FILE, PICKLED, SINGLE_FILE
from lockstep.workers.loading.shard_reader import ShardReader
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.sharding import plan_shards
from tests import oracle
from tests.workers.accuracy import FLOAT32_TOLERANCE, measure, random_prompts
from tests.workers.driving import LoneRank, group_of, worker_config
from tests.workers.loading.shards import read_shard

DOWN = "model.layers.1.mlp.down_proj"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def single(nine_heads, tmp_path):
    return shutil.copytree(nine_heads, tmp_path / "single")


@pytest.fixture
def indexed(nine_heads, tmp_path):
    folder = tmp_path / "indexed"
    transformers.AutoModelForCausalLM.from_pretrained(nine_heads).save_pretrained(folder, max_shard_size="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder


def rewrite(folder, change):
    save_file(change(load_file(folder / SINGLE_FILE)), folder / SINGLE_FILE)


def reader(folder, rank=0, ranks=1):
    spec = read_spec(folder)
    return ShardReader(folder, spec, plan_shards(spec, ranks)[rank])


def assert_matches(folder, original):
    with LoneRank(worker_config(folder)) as rank:
        assert measure(rank, original, random_prompts(211)) < FLOAT32_TOLERANCE


def test_an_indexed_checkpoint_loads_and_leftovers_beside_it_are_ignored(indexed, nine_heads):
    (indexed / "consolidated.safetensors").write_bytes(b"not a checkpoint")
    assert_matches(indexed, nine_heads)


def test_a_checkpoint_saved_without_its_head_loads(tmp_path):
    original = oracle.save_random_gpt2(tmp_path / "original")
    bare = shutil.copytree(original, tmp_path / "bare")
    mask = {"h.0.attn.bias": np.ones((4, 4), bool)}
    rewrite(bare, lambda tensors: {name.removeprefix("transformer."): value for name, value in tensors.items()} | mask)
    assert_matches(bare, original)


@pytest.mark.parametrize(("family", "pickled"), [("mixtral", False), ("qwen3_moe", True)])
def test_a_layers_experts_may_be_stacked_in_one_tensor(small_model, tmp_path, family, pickled):
    model = transformers.AutoModelForCausalLM.from_pretrained(small_model(family))
    assert any(tensor.ndim == 3 for tensor in model.state_dict().values())
    if pickled:
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / PICKLED.single_file)
    else:
        model.save_pretrained(tmp_path, save_original_format=False)
    np.testing.assert_equal(read_shard(tmp_path, 1, 2), read_shard(small_model(family), 1, 2))


@pytest.fixture
def tied(small_model, tmp_path):
    return shutil.copytree(small_model("qwen2"), tmp_path / "tied")


def test_tied_weights_may_be_stored_under_the_heads_name(tied, small_model):
    rewrite(tied, lambda tensors: {name.replace(EMBEDDING, HEAD): value for name, value in tensors.items()})
    assert_matches(tied, small_model("qwen2"))


def test_a_stored_copy_of_a_tied_head_is_not_loaded(tied):
    rewrite(tied, lambda tensors: tensors | {HEAD: tensors[EMBEDDING].astype(np.float16)})
    assert reader(tied).spec.tied_embeddings


def test_a_stored_head_that_differs_outranks_a_config_that_ties_it(tied):
    rewrite(tied, lambda tensors: tensors | {HEAD: -tensors[EMBEDDING]})
    assert_matches(tied, tied)


def test_matrices_that_are_joined_may_be_stored_in_different_types(single):
    key = "model.layers.0.self_attn.k_proj.weight"
    rewrite(single, lambda tensors: tensors | {key: tensors[key].astype(np.float16)})
    assert_matches(single, single)


def test_a_rank_gets_a_view_of_its_slice_and_only_rank_0_gets_a_summed_bias(nine_heads):
    stored = load_file(nine_heads / SINGLE_FILE)
    first, second = (reader(nine_heads, rank, 2).read("down", 1) for rank in (0, 1))
    np.testing.assert_array_equal(np.hstack([first.values, second.values]), stored[f"{DOWN}.weight"])
    np.testing.assert_array_equal(first.bias, stored[f"{DOWN}.bias"])
    assert second.bias is None
    assert not first.values.flags.writeable, "a copy would be writeable"


def test_a_shard_that_the_index_names_must_be_there(indexed):
    missing = json.loads((indexed / INDEX_FILE).read_text())["weight_map"][f"{DOWN}.weight"]
    (indexed / missing).unlink()
    with pytest.raises(ModelError, match=f"{missing} is missing"):
        reader(indexed)


def test_an_index_must_have_a_weight_map(indexed):
    (indexed / INDEX_FILE).write_text("{}")
    with pytest.raises(ModelError, match=f"{INDEX_FILE} has no weight_map"):
        reader(indexed)


def test_a_folder_without_weights_is_refused(single):
    (single / SINGLE_FILE).unlink()
    with pytest.raises(ModelError, match=f"{SINGLE_FILE} is missing"):
        reader(single)


@pytest.mark.parametrize("missing", [f"{DOWN}.weight", f"{DOWN}.bias", "lm_head.weight"])
def test_a_missing_tensor_is_refused_by_name(single, missing):
    rewrite(single, lambda tensors: {name: value for name, value in tensors.items() if name != missing})
    with pytest.raises(ModelError, match=f"no tensor {missing.removeprefix('model.')}"):
        reader(single).check()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(lambda value: value[:, 1:].copy(), r"has shape \(90, 156\).*\(90, 157\)"), (np.int8, "is stored as I8")],
)
def test_a_tensor_of_the_wrong_shape_or_type_is_refused_by_name(single, spoil, reason):
    rewrite(single, lambda tensors: tensors | {f"{DOWN}.weight": spoil(tensors[f"{DOWN}.weight"])})
    with pytest.raises(ModelError, match=f"{DOWN}.weight {reason}"):
        reader(single).check()


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_cut_file_is_refused_by_name(single, kept):
    path = single / SINGLE_FILE
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{SINGLE_FILE} is cut short"):
        reader(single)


def test_a_group_does_not_start_on_a_damaged_checkpoint_and_says_why(single):
    rewrite(single, lambda tensors: {name: value for name, value in tensors.items() if name != f"{DOWN}.bias"})
    with (
        pytest.raises(StartupError, match=r"no tensor layers\.1\.mlp\.down_proj\.bias"),
        group_of(2, worker_config(single)),
    ):
        pass
