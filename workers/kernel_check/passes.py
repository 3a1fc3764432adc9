"""Remembers on disk that a check has passed, under a name that covers all that could change its verdict."""

import contextlib
import hashlib
import json
import os
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.cache_home import cache_home

_SOURCES = Path(__file__).parents[1]
_LIBRARIES = {"cpu": ("numba", "llvmlite", "numpy"), "cuda": ("torch", "triton", "numpy")}
_COMPILER_VARIABLES = ("NUMBA_", "TRITON_")


class PassRecord:
    def __init__(self, context: RankContext) -> None:
        """`context` is the check's own, from which all that no kernel depends on has been removed."""
        digest = hashlib.sha256(json.dumps(_circumstances(context), default=sorted).encode())
        for source in sorted(_SOURCES.rglob("*.py")):
            digest.update(source.read_bytes())
        self._path = cache_home() / "checks" / digest.hexdigest()[:32]

    def exists(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (`Path.exists` raises for a folder that cannot be entered)

    def save(self) -> None:
        """With a cache that cannot be written, each start checks again."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()


def _circumstances(context: RankContext) -> list[object]:
    config, placement = context.config, context.placement
    variables = [item for item in os.environ.items() if item[0].startswith(_COMPILER_VARIABLES)]
    return [
        *(asdict(context.spec), asdict(config), placement.rank, placement.world_size, context.threads),
        _describe_gpu(placement.device_index) if config.device == "cuda" else _describe_cpu(),
        [sys.version, *map(_version, _LIBRARIES[config.backend])],
        sorted(item for item in variables if not item[0].endswith("_CACHE_DIR")),
    ]


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # The check then says what is missing.
        return None


def _describe_cpu() -> list[str]:
    from llvmlite import binding

    return [binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()]


def _describe_gpu(index: int) -> list[object]:
    import torch

    from lockstep.workers.backends.cuda.requirements import check_machine, driver_cuda_version

    check_machine(index)
    card = torch.cuda.get_device_properties(index)
    return [card.name, str(card.uuid), driver_cuda_version(), torch.version.cuda]
