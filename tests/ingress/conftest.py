import contextlib
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.ingress.sentencepiece_style import write_checkpoint
from tests.ingress.serving import serve

HUB_NAMES = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2"}
FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json"]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    pieces = tmp_path_factory.mktemp("pieces")
    write_checkpoint(pieces)
    real = {key: Path(snapshot_download(name, allow_patterns=FILES)) for key, name in HUB_NAMES.items()}
    return real | {"pieces": pieces}


@pytest.fixture(scope="module")
def servers(folders):
    """Return a function from a key of `folders` to its running server, with a fresh script."""
    running = {}
    with contextlib.ExitStack() as stack:

        def server(key):
            if key not in running:
                running[key] = stack.enter_context(serve(folders[key]))
            running[key].source.reset()
            return running[key]

        yield server


@pytest.fixture
def smol(servers):
    return servers("smol")


@pytest.fixture
def gpt2(servers):
    return servers("gpt2")


@pytest.fixture
def pieces(servers):
    return servers("pieces")
