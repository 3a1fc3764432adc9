"""A node downloads only the files that its ranks read."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save

from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.checkpoint import INDEX_FILE, SINGLE_FILE
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.loading.hub import fetch_description, identify_weights, pin
from lockstep.workers.loading.opening import open_weights
from lockstep.workers.loading.wanted import WantedTensors
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.families import FAMILIES, TEXT_FAMILIES, WRAPPERS, read_spec
from lockstep.workers.specs.mtp import with_head
from lockstep.workers.specs.sharding import ModelSlices
from tests import oracle
from tests.mock_hub import NAME, mock_hub
from tests.workers.loading.test_download import point_at


def file_of(name):
    numbers = "-".join(re.findall(r"\.(\d+)(?=\.)", name))
    return f"{numbers or 'ends'}.safetensors"


@pytest.fixture
def published(small_model, monkeypatch, tmp_path):
    """A file for each layer, and for each of the 7 experts of the last. Yields the model as one file, in a folder."""
    folder = small_model("qwen3_moe")
    tensors = load_file(folder / SINGLE_FILE)
    weight_map = {name: file_of(name) for name in tensors}
    files = {
        file: save({name: each for name, each in tensors.items() if weight_map[name] == file})
        for file in set(weight_map.values())
    }
    files[INDEX_FILE] = json.dumps({"weight_map": weight_map}).encode()
    with mock_hub(files | {"config.json": (folder / "config.json").read_bytes(), "tokenizer.json": b"{}"}) as hub:
        hub.publishes_checksums = True
        point_at(monkeypatch, hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield folder


def test_ranks_download_their_own_layers_and_experts_alone_and_agree_on_the_checkpoint(published):
    source = replace(pin(NAME), expert_parallel=True)
    config = WorkerConfig(source, 16, weights=identify_weights(source))
    spec = replace(fetch_spec(source), stage=range(2, 4))

    def files_after_loading(shard):
        ours, whole = (open_weights(each, spec, shard) for each in (config, WorkerConfig(pin(str(published)), 16)))
        for role, layer, part in ModelSlices(spec, shard):
            for expert in part.held_experts:
                np.testing.assert_array_equal(*(each.read(role, layer, expert).values for each in (ours, whole)))
        return {path.stem for path in fetch_description(source).glob("*.safetensors")}

    assert files_after_loading(Shard(1, 3)) == {"ends", "2", "3", "3-3", "3-4"}
    assert files_after_loading(Shard(2, 3)) == {"ends", "2", "3", "3-3", "3-4", "3-5", "3-6"}


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *WRAPPERS])
def test_a_rank_wants_its_own_weights_under_any_of_their_names_and_no_other_layers(tmp_path, family):
    oracle.small_config(family).save_pretrained(tmp_path)
    whole, shard = read_spec(tmp_path).with_expert_parallel(), Shard(1, 2)
    spec = replace(whole, stage=range(1, len(whole.layers)))
    wanted, names = WantedTensors(spec, shard), FAMILIES[spec.family].names

    def tensors_of(slices):
        places = ((role, layer, expert) for role, layer, part in slices for expert in part.held_experts)
        return {f"{name}.weight" for place in places for name in names(*place)}

    own, others = tensors_of(ModelSlices(spec, shard)), tensors_of(ModelSlices(whole, Shard()))
    of_layers = {name for name in others - own if re.search(r"\.\d+\.", name)}
    assert all(map(wanted, own))
    assert of_layers and not any(map(wanted, of_layers))


def test_an_mtp_head_is_wanted_only_by_a_rank_that_drafts_with_it(tmp_path):
    oracle.small_config("deepseek_v3").save_pretrained(tmp_path)
    spec, name = read_spec(tmp_path), "model.layers.2.eh_proj.weight"
    assert [WantedTensors(each, Shard())(name) for each in (spec, with_head(spec))] == [False, True]
