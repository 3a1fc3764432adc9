"""From a hub name or a folder to files on this node."""

import hashlib
import os
from pathlib import Path

from workers.errors import ModelError
from workers.loading.checkpoint import INDEX_FILE, LAYOUTS, PICKLED, list_weight_files
from workers.quantization.declared import SETTINGS_FILES
from workers.wire import message

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    *SETTINGS_FILES,
    INDEX_FILE,
    PICKLED.index_file,
]


@message
class ModelSource:
    """A model that every node resolves to the same weights."""

    name: str
    """An absolute folder, or a hub name."""
    commit: str | None = None
    """The hub commit; None for a folder."""
    download_dir: str | None = None
    description_files: list[str] | None = None
    """Those that the commit has, so that a node can tell a whole cache from a part of one without the hub."""


def pin(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelSource:
    """Settle what `name` means now, so that a later push to the hub changes nothing."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return ModelSource(str(folder.absolute()))
    if name.startswith((".", "~")) or folder.is_absolute():
        raise ModelError(f"there is no folder {folder}")
    if download_dir is not None:
        download_dir = str(Path(download_dir).expanduser().absolute())  # Actors have other working folders.
    snapshot = _download(name, revision, download_dir, _DESCRIPTION_FILES)
    files = sorted(path.name for pattern in _DESCRIPTION_FILES for path in snapshot.glob(pattern))
    return ModelSource(name, snapshot.name, download_dir, files)


def fetch_description(source: ModelSource) -> Path:
    """Return a folder with the config and the tokenizer."""
    if source.commit is None:
        return Path(source.name)
    folder = _snapshot_folder(source)
    if source.description_files and all((folder / name).exists() for name in source.description_files):
        return folder
    return _download(source.name, source.commit, source.download_dir, _DESCRIPTION_FILES)


def fetch_weights(source: ModelSource, load_format: str = "auto") -> Path:
    """Return a folder with the weights too. The hub's locks let one process of a node download each file."""
    folder = fetch_description(source)
    for layout in LAYOUTS[load_format]:
        if source.commit is None or all((folder / name).exists() for name in list_weight_files(folder, load_format)):
            break
        _download(source.name, source.commit, source.download_dir, layout.files_in(folder) or [layout.single_file])
    return folder


def identify_weights(source: ModelSource, load_format: str = "auto") -> str:
    """Return what differs between two sources unless their weights are the same."""
    if source.commit is not None:
        return source.commit
    folder = Path(source.name)
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in (folder / name for name in list_weight_files(folder, load_format)):
        if path.is_file():
            _digest_samples(digest, path)
    return digest.hexdigest()[:40]


def _digest_samples(digest: "hashlib._Hash", path: Path) -> None:
    """Add 256 pages from all over the file: reading the whole of a large model would take minutes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(4096, size // 256)):
            digest.update(os.pread(file.fileno(), 4096, offset))


def _snapshot_folder(source: ModelSource) -> Path:
    from huggingface_hub import constants

    repository = "--".join(["models", *source.name.split("/")])
    return Path(source.download_dir or constants.HF_HUB_CACHE) / repository / "snapshots" / str(source.commit)


def _download(name: str, revision: str | None, download_dir: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, cache_dir=download_dir, allow_patterns=files))
    except Exception as error:  # The hub raises its own errors, its HTTP client's and the file system's.
        raise ModelError(_explain(error, name, revision)) from error


def _explain(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated: ask for access at {constants.ENDPOINT}/{name}, "
            "then set HF_TOKEN on every node to a token of the account that was granted it"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {revision!r}: check --revision"
    remedy = "for a gated or private model, set HF_TOKEN"
    if constants.HF_HUB_OFFLINE:
        remedy = "HF_HUB_OFFLINE is set, and the cache does not have all of it"
    reason = " ".join(str(error).split())
    return f"{name} is not a folder, and could not be fetched from the Hugging Face hub ({remedy}): {reason}"
