"""The settings for adapters, and an adapter's folder as the model."""

import json
import shutil

import pytest

from lockstep.deploy.app import build
from lockstep.deploy.commands.cli import parse_settings
from lockstep.deploy.commands.plan import plan
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.errors import SettingsError
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.hub import pin
from tests import oracle, peft_oracle
from tests.workers.loading.test_hub import FILES, NAME, OLD, hub  # noqa: F401 (a fixture)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return oracle.save_random_llama(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return peft_oracle.save_adapter(tmp_path_factory.mktemp("adapter"), base, r=24)


def parse(*arguments):
    return parse_settings(["serve", *map(str, arguments)])


def configure(*arguments):
    settings = parse(*arguments)
    return configure_server(settings, inspect_model(settings, download_weights=False), gpus=0)


def test_modules_are_read_in_each_of_vllms_spellings(tmp_path):
    (tmp_path / "s.yaml").write_text("enable-lora: true\nlora-modules:\n- a=x=1\n- {name: b, path: y}")
    flags = ["--enable-lora", "--lora-modules", "a=x=1", '{"name": "b", "path": "y", "base_model_name": "m"}']
    for settings in (parse("m", *flags), parse("m", "--config", tmp_path / "s.yaml")):
        assert [(module.name, module.path) for module in settings.lora_modules] == [("a", "x=1"), ("b", "y")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-modules a=b", "--lora-modules needs --enable-lora"),
        ("--allow-runtime-lora-updating", "needs --enable-lora"),
        ("--enable-lora --lora-modules ./folder", "each must be NAME=PATH"),
        ("--enable-lora --lora-modules a=b a=c", "the name a is taken"),
        ("--enable-lora --lora-modules m=b", "the name m is taken"),
        ("--enable-lora --max-lora-rank 513", "less than or equal to 512"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, message):
    with pytest.raises(SettingsError, match=message):
        parse("m", *flags.split())


def test_vllms_variable_allows_updates_unless_the_flag_forbids_them(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    flags = [["--enable-lora"], ["--enable-lora", "--no-allow-runtime-lora-updating"], []]
    assert [parse("m", *each).allow_runtime_lora_updating for each in flags] == [True, False, False]


def test_the_plan_counts_the_slots_and_checks_the_adapters(base, adapter, capsys):
    def used_bytes(*flags):
        plan([parse(base, *flags)], None, None, as_json=True)
        (rank,) = json.loads(capsys.readouterr().out)["ranks"]
        return rank["weight_bytes"] + rank["working_bytes"]

    assert used_bytes() < used_bytes("--enable-lora") < used_bytes("--enable-lora", "--max-loras", 8)
    with pytest.raises(ModelError, match=r"--lora-modules a: .* has rank 24, over --max-lora-rank 16"):
        used_bytes("--enable-lora", "--lora-modules", f"a={adapter}")


def test_an_adapters_folder_is_applied_to_its_base(base, adapter):
    config, plain = configure(adapter), configure(base)
    worker, ingress = config.group.worker, config.ingress
    assert (worker.model.name, worker.enable_lora, worker.max_lora_rank) == (str(base), True, 24)
    assert (ingress.served_model_names, ingress.lora.own.source.name) == ([str(adapter)], str(adapter))
    assert ingress.tokenizer_folder == base
    assert ingress.fingerprint == plain.ingress.fingerprint | {"adapter": ingress.lora.own.digest}


def test_a_tokenizer_or_a_base_that_was_saved_beside_the_adapter_is_used(base, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text("{}")
    config = configure(tmp_path)
    assert (config.ingress.tokenizer_folder, config.ingress.model_folder) == (tmp_path, base)
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    config = configure(tmp_path)
    assert (config.ingress.model_folder, config.ingress.lora.own.rank) == (tmp_path, 24)


def test_an_adapter_whose_base_has_moved_names_the_remedy(adapter, tmp_path):
    path = shutil.copytree(adapter, tmp_path / "copy") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "/gone"}))
    with pytest.raises(ModelError, match=r"an adapter of /gone, but there is no folder /gone.* --lora-modules NAME="):
        configure(path.parent)


def test_an_adapters_folder_may_give_the_tokenizer(base, adapter):
    config = configure(base, "--tokenizer", adapter)
    assert (config.ingress.tokenizer_folder, config.ingress.lora) == (adapter, None)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_the_builder_refuses_a_folder_with_an_adapters_weights_alone(tmp_path, name):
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
