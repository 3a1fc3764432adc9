"""What `make serve` and the tests do about a hub that lacks SmolLM2."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError

from lockstep.cluster.ingress.apis.openai import chat
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.deploy.commands import demo
from lockstep.deploy.commands.cli import parse_settings
from tests import hub, oracle
from tests.ingress.serving import HELLO, config_for

CHECKOUT = Path(__file__).parents[2]


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(self.server.status)

    do_HEAD = do_GET


@pytest.fixture
def empty_hub(monkeypatch, tmp_path):
    """A hub on loopback that answers 404, and an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.status = 404
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def cache(folder, *names):
    """Put empty files of the chat model in a cache."""
    repository, commit = folder / f"models--{demo.MODEL.replace('/', '--')}", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for name in names:
        (snapshot / name).touch()


def chosen(*flags):
    return parse_settings(demo.with_model(flags))


def test_without_the_chat_model_distilgpt2_is_served_and_the_user_is_told(empty_hub, capsys):
    settings = chosen("-tp", "2")
    assert (settings.model, settings.tensor_parallel_size) == (oracle.DISTILGPT2, 2)
    assert f"Serving {oracle.DISTILGPT2} instead" in capsys.readouterr().err
    assert Path(settings.chat_template).parent == Path(settings.generation_config) == demo.FALLBACK_FOLDER


def test_the_fallback_words_a_chat_as_a_transcript_and_ends_its_reply():
    template = (demo.FALLBACK_FOLDER / "chat_template.jinja").read_text()
    folder = oracle.model_folder(oracle.DISTILGPT2)
    processor = InputProcessor(config_for(folder, chat_template=template, generation_config=str(demo.FALLBACK_FOLDER)))
    job = chat.prepare({"messages": HELLO}, processor, 1024).job
    assert processor.tokenizer.pipeline.decode(job.prompts[0].tokens) == "User: Hello\nAssistant:"
    assert (job.prompts[0].max_tokens, job.options.stop) == (64, ["\nUser:"])


def test_the_users_own_template_and_defaults_stay(empty_hub):
    settings = chosen("--chat-template", "mine.jinja", "--generation-config", "vllm")
    assert (settings.chat_template, settings.generation_config) == ("mine.jinja", "vllm")


def test_a_cached_chat_model_is_served_whatever_the_hub_says(empty_hub, tmp_path):
    cache(tmp_path, "config.json", "model.safetensors")
    assert chosen().model == demo.MODEL


def test_a_cache_without_the_weights_is_not_enough(empty_hub, tmp_path):
    cache(tmp_path, "config.json")
    assert chosen().model == demo.FALLBACK


def test_a_model_or_revision_that_the_user_names_is_never_replaced(empty_hub):
    assert chosen("--model", "a/b").model == chosen("a/b").model == "a/b"
    assert chosen("--model", demo.MODEL).model == chosen("--revision", "v1").model == demo.MODEL


@pytest.mark.parametrize(
    ("variables", "command"),
    [
        (["MODEL="], "python -m lockstep.deploy.commands.demo serve"),
        ([f"MODEL={demo.MODEL}"], f"lockstep serve {demo.MODEL}"),
    ],
)
def test_make_chooses_a_model_only_if_it_is_given_none(variables, command):
    make = ["make", "--dry-run", "--old-file", ".venv/runtime", "serve", *variables]
    assert f"exec .venv/bin/{command} " in subprocess.check_output(make, cwd=CHECKOUT, text=True)


def test_a_test_skips_if_the_hub_lacks_its_model_and_fails_if_the_hub_is_broken(empty_hub, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.skip.Exception, match="does not serve a/absent: it answers 404"):
        hub.require("a/absent")
    empty_hub.status = 400
    with pytest.raises(LocalEntryNotFoundError):
        hub.require("a/unknown")
