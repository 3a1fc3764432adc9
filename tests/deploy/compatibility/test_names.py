"""Every public name of release 0.1.0 is still there. A later release may add names, and may drop none."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.deploy.commands.cli import main, parse_settings
from lockstep.deploy.runtime.embedded import embed
from lockstep.deploy.runtime.launchers import assemble_with_launchers
from lockstep.v1 import inference_pb2
from tests import oracle
from tests.chat_tokenizer import VOCAB_SIZE, write_chat_tokenizer
from tests.deploy.compatibility import surface

RELEASED = json.loads((Path(__file__).with_name("0.1.0") / "names.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_tokenizer(oracle.save_random_llama(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE))


def lost(found):
    assert found
    return [f"{kind}: {name}" for kind, names in found.items() for name in RELEASED[kind] if name not in names]


def test_the_commands_keep_their_flags_and_the_plan_its_keys(model):
    found = surface.command_names(main, model)
    assert lost(found) == []
    assert found["lockstep serve"] <= found["lockstep batch"] & found["lockstep plan"]


def test_the_routes_keep_their_keys_and_the_metrics_their_labels(model, monkeypatch):
    async def look(config, launchers):
        async with embed(config, launchers) as server:
            return await surface.http_names(server.app)

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with assemble_with_launchers(parse_settings(["serve", str(model), *surface.SERVER_FLAGS])) as assembled:
        assert lost(asyncio.run(look(*assembled))) == []


def test_grpc_keeps_its_methods_and_field_numbers():
    assert lost(surface.grpc_names(inference_pb2)) == []


def test_gpu_check_keeps_its_flags():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--help"]
    text = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True).stdout
    assert lost({"gpu_check": surface.flags_in(text)}) == []
