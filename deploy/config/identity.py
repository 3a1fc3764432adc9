"""What an ingress and a group must have in common, as both old and new ones run during an update."""

import hashlib

from lockstep.workers.loading.hub import fetch_description
from lockstep.workers.protocol.config import ModelSource, WorkerConfig

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")


def identify_group(worker: WorkerConfig, tokenizer: ModelSource) -> str:
    """The vocabulary counts because a controller masks a grammar's tokens by its own, and the ingress spells them.

    The config tells apart two models whose weights are made up.
    """
    folder = fetch_description(tokenizer)
    paths = [fetch_description(worker.model) / "config.json", *(folder / name for name in _VOCABULARY_FILES)]
    digests = (hashlib.sha256(path.read_bytes() if path.is_file() else b"").digest() for path in paths)
    return f"{worker.identity} {hashlib.sha256(b''.join(digests)).hexdigest()[:16]}"
