"""A model with an adapter's files is refused at every door, as only its base would be served."""

import json
import subprocess
import sys

import pytest

from lockstep.deploy.app import build
from lockstep.deploy.commands.cli import parse_settings
from lockstep.deploy.config.server import inspect_model
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.hub import pin
from tests import oracle
from tests.server import free_port
from tests.workers.loading.test_hub import FILES, NAME, OLD, hub  # noqa: F401 (a fixture)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = oracle.save_random_llama(tmp_path_factory.mktemp("adapted"))
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.safetensors").touch()
    return folder


@pytest.mark.parametrize("command", ["plan", "batch", "serve"])
def test_a_command_names_the_adapter_and_the_remedy(adapted, tmp_path, command):
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    flags = {
        "plan": [],
        "batch": ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"],
        "serve": ["--port", str(free_port())],
    }[command]
    run = subprocess.run([sys.executable, "-m", "lockstep", command, adapted, *flags], capture_output=True, text=True)
    assert run.returncode != 0
    assert "adapter_config.json, adapter_model.safetensors" in run.stderr
    assert "merge_and_unload" in run.stderr and "Traceback" not in run.stderr


def test_an_adapters_folder_may_give_the_tokenizer(adapted, tmp_path):
    settings = parse_settings(["serve", str(oracle.save_random_llama(tmp_path)), "--tokenizer", str(adapted)])
    assert inspect_model(settings, download_weights=False).tokenizer.name == str(adapted)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_the_builder_refuses_a_folder_with_any_of_an_adapters_files_alone(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ModelError, match=rf"holds an adapter \({name}\).* merge it"):
        build({"model": str(tmp_path)})


def test_a_hub_repository_with_an_adapter_is_refused(hub, tmp_path):  # noqa: F811
    hub.files = FILES | {"adapter_config.json": "{}"}
    with pytest.raises(ModelError, match=f"{NAME} holds an adapter"):
        pin(NAME, download_dir=str(tmp_path))


def test_a_hub_repository_is_refused_for_an_adapters_weights_without_downloading_them(hub, tmp_path):  # noqa: F811
    trees = tmp_path / f"models--{NAME.replace('/', '--')}" / "trees"
    trees.mkdir(parents=True)
    (trees / f"{OLD}.json").write_text(json.dumps({"files": {"adapter_model.bin": {}}}))
    with pytest.raises(ModelError, match=r"adapter_model\.bin"):
        pin(NAME, download_dir=str(tmp_path))
