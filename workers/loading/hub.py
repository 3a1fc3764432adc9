"""From a hub name or a folder to files on this node."""

import fnmatch
import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import INDEX_FILE, LAYOUTS, PICKLED, list_weight_files
from lockstep.workers.loading.checksums import SHA256, checksums
from lockstep.workers.protocol.config import ModelSource
from lockstep.workers.specs.config import read_json
from lockstep.workers.specs.quantization_config import SETTINGS_FILES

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
    "adapter_config.json",
]
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*", "adapter_model-*")


def pin(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelSource:
    """Settle which model `name` means now, so that a later push to the hub changes nothing."""
    source = pin_tokenizer(name, revision, download_dir)
    _refuse_adapter(source)
    return source


def pin_tokenizer(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelSource:
    """The same for a source whose weights are not wanted, so it may be an adapter's."""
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
    """Return a digest of every byte of the config and the weights, wherever they lie and whatever their times.

    For a hub file that this node has not downloaded, the checksum that the hub publishes stands in.
    """
    folder, published = fetch_description(source), _published_files(source)
    names = _published_weight_files(folder, published, load_format)
    if not names or not all(published.get(name) or (folder / name).is_file() for name in names):
        names = list_weight_files(fetch_weights(source, load_format), load_format)
    here = [name for name in names if (folder / name).is_file()]
    found = published | dict(zip(here, checksums([folder / name for name in here]), strict=True))
    configs = [folder / name for name in ("config.json", *SETTINGS_FILES)]
    parts = [hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None for path in configs]
    return hashlib.sha256(json.dumps(parts + [found.get(name) for name in names]).encode()).hexdigest()[:40]


def _published_files(source: ModelSource) -> dict[str, str | None]:
    """Return the commit's files, the large ones with their SHA-256, if a download has left that list in the cache."""
    if source.commit is None:
        return {}
    path = _snapshot_folder(source).parents[1] / "trees" / f"{source.commit}.json"
    if not path.is_file():
        return {}
    files = {name: str(entry.get("lfs_sha256")) for name, entry in read_json(path).get("files", {}).items()}
    return {name: checksum if SHA256.fullmatch(checksum) else None for name, checksum in files.items()}


def _published_weight_files(folder: Path, published: Collection[str], load_format: str) -> list[str]:
    """Name the files that `fetch_weights` would end up with."""
    if all((folder / name).exists() for name in list_weight_files(folder, load_format)):
        return list_weight_files(folder, load_format)
    offered = (fnmatch.filter(published, each.single_file) or each.files_in(folder) for each in LAYOUTS[load_format])
    return next(filter(None, offered), [])


def _refuse_adapter(source: ModelSource) -> None:
    """Only the base model's weights would be read, and its replies taken for the adapted model's."""
    folder = Path(source.name) if source.commit is None else _snapshot_folder(source)
    names = {*_published_files(source), *(path.name for path in folder.glob("adapter_*"))}
    if found := sorted(name for pattern in _ADAPTER_FILES for name in fnmatch.filter(names, pattern)):
        raise ModelError(
            f"{source.name} holds an adapter ({', '.join(found)}), and adapters are not supported: merge it into its "
            "base model with PEFT's merge_and_unload(), and save that to a new folder. If the weights beside it are "
            "the ones to serve, copy them to a folder without the adapter's files"
        )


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
