"""The memory of this machine's GPUs and host, found without starting Ray or importing torch."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from lockstep.cluster.group.config import GroupConfig
from lockstep.workers.planning.fit import Fit
from lockstep.workers.resources import available_memory_bytes
from lockstep.workers.specs.model import ModelSpec

_QUERY = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]


class Gpus(NamedTuple):
    number: int
    memory_bytes: int | None
    """Of the largest; None if the driver does not say."""


def local_gpus() -> Gpus:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return Gpus(0, None)
    try:
        sizes = subprocess.run(_QUERY, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):  # A container can have the devices without the program.
        sizes = ["unknown" for _ in Path("/dev").glob("nvidia[0-9]*")]
    known = bool(sizes) and all(size.strip().isdecimal() for size in sizes)
    number = min(len(sizes), len(visible.split(","))) if visible else len(sizes)
    return Gpus(number, max(map(int, sizes)) * 2**20 if known else None)


def fit_here(spec: ModelSpec, group: GroupConfig, gpu_bytes: int | None, groups: int = 1) -> Fit | None:
    """Place `groups` groups on GPUs of that size, or in this host's free memory. None if the size is not known."""
    fixed = group.num_blocks_override, 1 if group.spares is None else group.spares
    if group.worker.device == "cpu":
        return Fit(spec, group.worker, group.tensor_size, available_memory_bytes(), groups, *fixed)
    return Fit(spec, group.worker, group.tensor_size, gpu_bytes, None, *fixed) if gpu_bytes else None


def share_host(fits: list[Fit]) -> list[Fit]:
    """Give each model on CPUs what it holds, and an equal part for each group of the memory that all leave free."""
    groups = [fit.groups_on_host or 0 for fit in fits]
    held = [
        count * (sum(rank.weights + rank.working for rank in fit.ranks) + fit.spares * fit.spare_bytes)
        for fit, count in zip(fits, groups, strict=True)
    ]
    shared = []
    for fit, own_groups, own_bytes in zip(fits, groups, held, strict=True):
        left = fit.memory_bytes - sum(held)
        memory_bytes = max(0, own_bytes + min(left, left * own_groups // max(1, sum(groups))))
        shared.append(replace(fit, memory_bytes=memory_bytes) if own_groups else fit)
    return shared


def require_local_room(spec: ModelSpec, group: GroupConfig, gpus: Gpus, groups: int) -> None:
    """Raise `ModelError` if this machine surely cannot hold the weights."""
    fit = fit_here(spec, group, gpus.memory_bytes, groups)
    if fit is not None:
        swap = psutil.swap_memory().free if group.worker.device == "cpu" else 0
        replace(fit, memory_bytes=fit.memory_bytes + swap).require_room()
