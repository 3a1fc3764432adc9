"""The cores and memory that this process may really use, within its affinity and its container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Count physical cores: a second thread on one only competes for its vector units."""
    logical = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    return max(1, min([cores, *map(int, cpu_quotas())]))


def available_memory_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *memory_headrooms()])


def memory_capacity_bytes() -> int:
    """Return the most that this process could hold if nothing else ran, with swap."""
    limits = [limit for _, limit in _memory_limits(_CGROUP_ROOT, _MEMBERSHIP)]
    return min([int(psutil.virtual_memory().total), *limits]) + int(psutil.swap_memory().total)


def cpu_quotas(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> Iterator[float]:
    """Yield each limit, in cores, that cgroups v2 or v1 put on this process."""
    for folder in _cgroups(root, membership, "cpu"):
        limit = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            yield int(limit[0]) / int(limit[1])


def memory_headrooms(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    """Yield the bytes left under each memory limit. Cached files do not count, as they can be dropped."""
    for folder, limit in _memory_limits(root, membership):
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=True))
        # Shared memory, such as Ray's object store, is filed under the cache but cannot be dropped.
        held = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        yield max(0, limit - sum(int(stat.get(key, 0)) for key in held))


def _memory_limits(root: Path, membership: Path) -> Iterator[tuple[Path, int]]:
    for folder in _cgroups(root, membership, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            yield folder, int(limit[0])


def _cgroups(root: Path, membership: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it."""
    for line in _read(membership).splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
