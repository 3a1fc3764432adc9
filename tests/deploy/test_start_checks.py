"""What can be found wrong without a cluster is, by `inspect_model`."""

import json
import subprocess
import sys

import pytest

from lockstep.deploy.commands.cli import parse_settings
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.errors import SettingsError

CONFIG = {
    "model_type": "llama",
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
TEMPLATE = "{% for message in messages %}\né {{ message.content }}\n{% endfor %}\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def inspect(folder, *flags):
    settings = parse_settings(["serve", str(folder), "--load-format", "dummy", *map(str, flags)])
    return settings, inspect_model(settings, download_weights=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--generation-config", "nope"], "nope/generation_config.json does not exist"),
        (["--chat-template", "{% if"], "the template is broken at line 1"),
        (["--chat-template", "{{ messages | pear }}"], "pear"),
        (["--kv-cache-dtype", "fp8", "--device", "cpu"], "needs the cuda back end, not cpu"),
        (["--kv-cache-dtype", "fp8", "--backend", "reference"], "needs the cuda back end, not reference"),
        (["--backend", "cpu", "--device", "cuda"], "cannot run on"),
        (["--backend", "cuda", "--device", "cpu"], "cannot run on"),
    ],
)
def test_settings_that_no_cluster_could_run_are_refused(folder, flags, message):
    with pytest.raises(SettingsError, match=message):
        inspect(folder, *flags)


@pytest.mark.parametrize("flags", ["--kv-cache-dtype fp8", "--backend cuda", "--backend cpu"])
def test_settings_that_depend_on_the_cluster_wait_for_it(folder, flags):
    inspect(folder, *flags.split())


@pytest.mark.parametrize(
    "text", ["{oops", "", "[]", '{"eos_token_id": "2"}', '{"eos_token_id": [2, true]}', '{"top_p": 0}']
)
@pytest.mark.parametrize("is_own", [True, False])
def test_a_bad_generation_config_is_named(folder, text, is_own):
    path = folder / ("" if is_own else "other") / "generation_config.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(SettingsError, match=str(path)):
        inspect(folder, "--generation-config", "auto" if is_own else path.parent)


def test_the_generation_config_is_found_before_ray_changes_the_home(folder, monkeypatch):
    (folder / "gen").mkdir()
    (folder / "gen" / "generation_config.json").write_text("{}")
    monkeypatch.setenv("HOME", str(folder))
    settings, model = inspect(folder, "--generation-config=~/gen")
    monkeypatch.setenv("HOME", str(folder / "elsewhere"))
    assert configure_server(settings, model, 0).ingress.generation_config == str(folder / "gen")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_template_as_people_save_it_reads_as_the_clean_one(folder, encoding, line_end):
    (folder / "t.jinja").write_bytes(TEMPLATE.replace("\n", line_end).encode(encoding))
    assert inspect(folder, "--chat-template", folder / "t.jinja")[1].chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "never uses `messages`"),
        (json.dumps({"chat_template": TEMPLATE}), "is JSON"),
        (TEMPLATE + "{% endif %}", "is broken at line 4"),
    ],
)
def test_a_file_that_is_no_template_is_named(folder, text, message):
    (folder / "t.jinja").write_text(text)
    with pytest.raises(SettingsError, match=f"t.jinja {message}"):
        inspect(folder, "--chat-template", folder / "t.jinja")


def test_the_limits_reach_the_ingress(folder):
    flags = ["--max-json-items", 7, "--max-messages", 8, "--max-prompt-tokens-per-request", 9]
    ingress = configure_server(*inspect(folder, *flags), 0).ingress
    assert (ingress.max_json_items, ingress.max_messages, ingress.max_prompt_tokens_per_request) == (7, 8, 9)


def test_the_checks_import_nothing_heavy(folder):
    program = f"""
import sys
from lockstep.deploy.commands.cli import parse_settings
import lockstep.deploy.commands.serve
from lockstep.deploy.config.server import inspect_model
flags = ["serve", {str(folder)!r}, "--load-format", "dummy", "--chat-template", {TEMPLATE!r}]
inspect_model(parse_settings(flags), download_weights=False)
assert not {{"fastapi", "ray", "torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
