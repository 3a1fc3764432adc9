"""From a hub name or a folder to files on this node."""

import fnmatch
import glob
import hashlib
import json
import logging
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import LAYOUTS, Wanted, every_tensor, list_weight_files
from lockstep.workers.loading.checksums import SHA256, checksums
from lockstep.workers.loading.description_files import (
    DESCRIPTION_FILES,
    MODEL_FILES,
    TEKKEN_FILE,
    Gaps,
    description_in,
    find_gaps,
    has_vocabulary,
    matching,
)
from lockstep.workers.loading.download import DownloadError, download
from lockstep.workers.loading.hub_cache import listed_files, remove_dead_downloads, repository_folder
from lockstep.workers.protocol.config import ModelSource
from lockstep.workers.specs.quantization_config import MODELOPT_FILE, SETTINGS_FILES

logger = logging.getLogger("lockstep.hub")

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*", "adapter_model-*")


def pin(
    name: str,
    revision: str | None = None,
    download_dir: str | None = None,
    unused: Collection[str] = (),
    *,
    with_adapter: bool = False,
) -> ModelSource:
    """Settle which model `name` means now, so that a later push to the hub changes nothing.

    `unused` are patterns of files that a setting replaces, so that a cache may lack them. `with_adapter` says that
    the caller applies the adapter whose files lie beside the model's.
    """
    source = _pin(name, revision, download_dir, unused)
    if not with_adapter:
        refuse_adapter(source)
    return source


def pin_adapter(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelSource:
    """The same for a source that needs none of a model's files."""
    return _pin(name, revision, download_dir, DESCRIPTION_FILES)


def pin_tokenizer(
    name: str, revision: str | None = None, download_dir: str | None = None, unused: Collection[str] = ()
) -> ModelSource:
    """The same for a source whose weights are not wanted, so it may be an adapter's."""
    return _pin(name, revision, download_dir, (*unused, *MODEL_FILES))


def fetch_description(source: ModelSource) -> Path:
    """Return a folder with the config and the tokenizer."""
    if source.commit is None:
        return Path(source.name)
    folder, files = _snapshot_folder(source), source.description_files or []
    if files and all((folder / name).exists() for name in files):
        return folder
    return _download_description(source, [*map(glob.escape, files)] or DESCRIPTION_FILES)


def fetch_weights(source: ModelSource, load_format: str = "auto", wanted: Wanted = every_tensor) -> Path:
    """Return a folder with the `wanted` weights too. The hub's locks let one process of a node download each file."""

    def has_weights(folder: Path) -> bool:
        return all((folder / name).exists() for name in list_weight_files(folder, load_format, wanted))

    folder = fetch_description(source)
    for layout in LAYOUTS[load_format]:
        if source.commit is None or has_weights(folder):
            break
        files = layout.files_in(folder, wanted) or [layout.single_file]
        try:
            download(source.name, source.commit, source.download_dir, files, has_weights)
        except DownloadError as error:
            if not has_weights(folder):
                lacking = next((name for name in files if not (folder / name).exists()), "weights")
                raise ModelError(f"{folder} lacks {lacking}. {error}") from error
    if source.commit is not None:
        remove_dead_downloads(folder.parents[1])
    return folder


def fetch_one_of(source: ModelSource, names: Collection[str]) -> Path:
    """Return the first of these files that the source has, downloading it if need be."""
    folder = Path(source.name) if source.commit is None else _snapshot_folder(source)
    for name in [name for name in names if (folder / name).is_file()] or names:
        if source.commit is not None and not (path := folder / name).is_file():
            download(source.name, source.commit, source.download_dir, [name], partial(_exists, path))
        if (folder / name).is_file():
            return folder / name
    raise ModelError(f"{source.name} has no {' or '.join(names)}")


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
    configs += folder.glob(MODELOPT_FILE)  # Only where it exists, as stored outputs hold the digests of other models.
    parts = [hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None for path in configs]
    return hashlib.sha256(json.dumps(parts + [found.get(name) for name in names]).encode()).hexdigest()[:40]


def _pin(name: str, revision: str | None, download_dir: str | None, unused: Collection[str]) -> ModelSource:
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)
    if folder.is_dir():
        return ModelSource(str(folder.absolute()))
    if name.startswith((".", "~")) or folder.is_absolute():
        raise ModelError(f"there is no folder {folder}")
    if download_dir is not None:
        download_dir = str(Path(download_dir).expanduser().absolute())  # Actors have other working folders.
    wanted = ModelSource(name, revision, download_dir)
    snapshot = _download_description(wanted, DESCRIPTION_FILES, {*unused, TEKKEN_FILE})
    if TEKKEN_FILE in listed_files(snapshot) and not has_vocabulary(description_in(snapshot)):
        _download_description(replace(wanted, commit=snapshot.name), [TEKKEN_FILE], unused)
    return ModelSource(name, snapshot.name, download_dir, description_in(snapshot))


def _download_description(source: ModelSource, patterns: Collection[str], unused: Collection[str] = ()) -> Path:
    """`source.commit` may be any revision. Without the hub, take a cache that lacks nothing that is needed."""

    def gaps_in(snapshot: Path) -> Gaps:
        if source.description_files:
            return find_gaps(snapshot, source.description_files)
        if listed := listed_files(snapshot):
            gaps = find_gaps(snapshot, listed)
        else:  # Nothing tells what the repository has, so expect what every model has.
            present = description_in(snapshot)
            lacks = {"config.json": "config.json" not in present, "tokenizer.json": not has_vocabulary(present)}
            gaps = Gaps([], [name for name, is_missing in lacks.items() if is_missing])
        return Gaps(*([name for name in names if not matching([name], unused)] for names in gaps))

    cause = "Unset HF_HUB_OFFLINE for one start, or copy it there"
    try:
        folder = download(source.name, source.commit, source.download_dir, [*patterns], lambda at: not any(gaps_in(at)))
    except DownloadError as error:
        if error.snapshot is None:
            raise
        folder, cause = error.snapshot, str(error)
    needed, optional = gaps_in(folder)
    if needed:
        raise ModelError(f"{folder} lacks {', '.join(needed)}, which the model needs. {cause}")
    if optional:
        logger.warning("going on without %s, which the cache of %s lacks", ", ".join(optional), source.name)
    return folder


def _published_files(source: ModelSource) -> dict[str, str | None]:
    """Return the commit's files, the large ones with their SHA-256, as far as the cache knows them."""
    listed = {} if source.commit is None else listed_files(_snapshot_folder(source))
    return {name: checksum if SHA256.fullmatch(str(checksum)) else None for name, checksum in listed.items()}


def _published_weight_files(folder: Path, published: Collection[str], load_format: str) -> list[str]:
    """Name the files that `fetch_weights` would end up with."""
    if all((folder / name).exists() for name in list_weight_files(folder, load_format)):
        return list_weight_files(folder, load_format)
    offered = (fnmatch.filter(published, each.single_file) or each.files_in(folder) for each in LAYOUTS[load_format])
    return next(filter(None, offered), [])


def refuse_adapter(source: ModelSource) -> None:
    """Only the base model's weights would be read, and its replies taken for the adapted model's."""
    folder = Path(source.name) if source.commit is None else _snapshot_folder(source)
    names = {*_published_files(source), *(path.name for path in folder.glob("adapter_*"))}
    if found := matching(names, _ADAPTER_FILES):
        raise ModelError(
            f"{source.name} holds an adapter ({', '.join(found)}), which cannot be applied here: merge it into its "
            "base model with PEFT's merge_and_unload(), and save that to a new folder. If the weights beside it are "
            "the ones to serve, copy them to a folder without the adapter's files"
        )


def _exists(path: Path, _snapshot: Path) -> bool:
    return path.exists()


def _snapshot_folder(source: ModelSource) -> Path:
    return repository_folder(source.name, source.download_dir) / "snapshots" / str(source.commit)
