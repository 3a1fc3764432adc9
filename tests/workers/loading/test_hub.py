"""Hub names and folders. The hub is switched off, or stood in for by a folder."""

import fnmatch
import shutil
from pathlib import Path

import httpx
import huggingface_hub
import pytest

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import INDEX_FILE, PICKLED, SINGLE_FILE
from lockstep.workers.loading.hub import fetch_description, fetch_weights, identify_weights, pin
from tests import oracle

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40
DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
FILES = {
    **dict.fromkeys([*DESCRIPTION, "one.safetensors", "two.safetensors", "training_args.bin"], "{}"),
    INDEX_FILE: '{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}',
}


class StandInHub:
    def __init__(self):
        self.main, self.calls, self.files = OLD, 0, FILES

    def snapshot_download(self, name, *, revision, cache_dir, allow_patterns):
        self.calls += 1
        snapshot = Path(cache_dir, f"models--{name.replace('/', '--')}", "snapshots", revision or self.main)
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in fnmatch.filter(self.files, pattern):
                (snapshot / file).write_text(self.files[file])
        return str(snapshot)


@pytest.fixture
def hub(monkeypatch):
    hub = StandInHub()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_a_warm_cache_is_pinned_and_found_offline(monkeypatch):
    folder = oracle.model_folder(oracle.DISTILGPT2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    source = pin(oracle.DISTILGPT2)
    assert source.commit == folder.name
    assert pin(oracle.DISTILGPT2, revision=source.commit) == source
    assert (fetch_weights(source) / SINGLE_FILE).samefile(folder / SINGLE_FILE)


def test_a_cold_cache_offline_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"{oracle.DISTILGPT2} is not a folder, and could not be fetched"):
        pin(oracle.DISTILGPT2, download_dir=str(tmp_path))


def test_weights_are_downloaded_only_when_asked_for_and_only_once(hub, tmp_path):
    source = pin(NAME, download_dir=str(tmp_path))
    assert names_in(fetch_description(source)) == {*DESCRIPTION, INDEX_FILE}
    assert names_in(fetch_weights(source)) == FILES.keys() - {"training_args.bin"}
    fetch_weights(source)
    assert hub.calls == 2


@pytest.mark.parametrize(
    ("published", "load_format", "fetched"),
    [
        ([SINGLE_FILE, PICKLED.single_file], "auto", SINGLE_FILE),
        ([SINGLE_FILE, PICKLED.single_file], "pt", PICKLED.single_file),
        ([PICKLED.single_file], "auto", PICKLED.single_file),
        (["gptq_model-4bit-128g.safetensors"], "auto", "gptq_model-4bit-128g.safetensors"),
        ([PICKLED.index_file, "part.bin"], "auto", "part.bin"),
        ([PICKLED.index_file, "part.bin", SINGLE_FILE], "auto", SINGLE_FILE),
    ],
)
def test_only_one_copy_of_the_weights_is_downloaded(hub, tmp_path, published, load_format, fetched):
    leftovers = ["training_args.bin", "consolidated.safetensors", "original/consolidated.00.pth"]
    hub.files = dict.fromkeys(["config.json", *published, *leftovers], '{"weight_map": {"a": "part.bin"}}')
    source = pin(NAME, download_dir=str(tmp_path))
    assert names_in(fetch_weights(source, load_format)) - {"config.json", PICKLED.index_file} == {fetched}
    calls = hub.calls
    fetch_weights(source, load_format)
    assert hub.calls == calls


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (huggingface_hub.errors.GatedRepoError, f"{NAME} is gated: ask for access at .*/{NAME}, then set HF_TOKEN"),
        (huggingface_hub.errors.RevisionNotFoundError, "no branch, tag or commit 'v2': check --revision"),
    ],
)
def test_a_refusal_by_the_hub_comes_with_its_remedy(monkeypatch, error, reason):
    def refuse(*_, **__):
        raise error("refused", response=httpx.Response(403, request=httpx.Request("GET", "http://localhost")))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(ModelError, match=reason):
        pin(NAME, "v2")


def test_a_node_that_joins_after_a_push_gets_the_pinned_commit(hub, tmp_path):
    source = pin(NAME, download_dir=str(tmp_path / "cache"))
    shutil.rmtree(tmp_path / "cache")
    hub.main = NEW
    assert fetch_weights(source).name == OLD


@pytest.mark.parametrize("late", [INDEX_FILE, "generation_config.json", "chat_template.jinja"])
def test_a_cache_that_another_process_has_half_filled_is_completed(hub, tmp_path, late):
    source = pin(NAME, download_dir=str(tmp_path))
    (fetch_description(source) / late).unlink()
    assert names_in(fetch_weights(source)) == FILES.keys() - {"training_args.bin"}


def test_relative_paths_mean_the_same_in_another_working_folder(hub, tmp_path, monkeypatch):
    (tmp_path / "local").mkdir()
    monkeypatch.chdir(tmp_path)
    sources = [pin("local"), pin(NAME, download_dir="cache")]
    folders = [fetch_description(source).absolute() for source in sources]
    monkeypatch.chdir(tmp_path / "local")
    assert [fetch_description(source).absolute() for source in sources] == folders


def test_a_path_that_does_not_exist_is_not_taken_for_a_hub_name(hub, tmp_path):
    with pytest.raises(ModelError, match=r"there is no folder .*absent"):
        pin(str(tmp_path / "absent"))


def test_a_folder_is_identified_by_its_contents_not_its_place(nine_heads, tmp_path):
    copy = shutil.copytree(nine_heads, tmp_path / "copy")
    original = identify_weights(pin(str(nine_heads)))
    assert identify_weights(pin(str(copy))) == original
    (copy / SINGLE_FILE).write_bytes((copy / SINGLE_FILE).read_bytes()[:-8192] + bytes(8192))
    assert identify_weights(pin(str(copy))) != original
