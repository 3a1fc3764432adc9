"""Real servers on real Ray. Each takes a while to start, so a module's tests share one."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests import oracle
from tests.server import Server

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """For a server. Afterwards, none of its processes may have looked outside, or have written to its home."""
    for name in (oracle.chat_model(), oracle.DISTILGPT2):
        oracle.model_folder(name)
    home, contacts = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("network") / "contacts"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "LOCKSTEP_"))}
    yield inherited | {
        "HOME": str(home),
        "HF_HOME": constants.HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "LOCKSTEP_DEVICE": "cpu",
        "LOCKSTEP_SPARE_WORKERS": "0",  # Each costs seconds. A test that kills ranks asks for one.
        "OUTSIDE_CONTACTS": str(contacts),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("offline")), str(CHECKOUT)]),
    }
    assert not contacts.exists(), contacts.read_text()
    assert not list(home.iterdir())


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random GPT-2 with the real tokenizer and context. It is for tests of deployment, with `paced_runner`."""
    folder = oracle.save_random_gpt2(tmp_path_factory.mktemp("tiny"), vocab_size=50_257, n_positions=1024)
    shutil.copy(oracle.model_folder(oracle.DISTILGPT2) / "tokenizer.json", folder)
    return str(folder)


@pytest.fixture(scope="module")
def server(request, environment):
    """The server that the module's `ARGUMENTS` and `API_KEY` describe."""
    key = getattr(request.module, "API_KEY", None)
    with Server(*request.module.ARGUMENTS.split(), environment=environment, api_key=key) as server:
        yield server
        print(server.log)
