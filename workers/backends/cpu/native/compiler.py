"""From a kernel's Python source to the address of machine code, by way of a cache on disk.

A kernel is a plain function `(thread, threads, *arguments) -> int`, compiled for the types that it is
called with. Its arguments are integers and pointers. It returns 0, or a reason to stop the program.
"""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numba
from filelock import FileLock

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_SOURCES = Path(__file__).parents[1]
_LAYOUTS = ("../host_slots.py", "../../batch.py", "../../sampling.py", "../../watch.py")
"""Kernels also bake in constants from these, and from the shared-memory collective."""


def subroutine(function: F) -> F:
    """Make `function` callable from kernels. It is compiled and cached as part of each."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


@functools.cache
def compile_kernel(function: Callable[..., int], argument_types: tuple[Any, ...]) -> Any:
    """Return a `cfunc`, whose `address` stays valid for the life of the process."""
    signature = numba.int64(numba.int64, numba.int64, *argument_types)
    with _cache(function.__name__):
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


@contextmanager
def _cache(name: str) -> Iterator[None]:
    """Point Numba at our folder. The lock spares ranks from all compiling a kernel, and racing on its index."""
    folder = cache_folder()
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        with FileLock(folder / f"{name}.lock"):
            yield
    finally:
        numba.config.CACHE_DIR = before


@functools.cache
def cache_folder() -> Path:
    """Numba looks only at a kernel's own file, so the folder is named after all that kernels are made from."""
    sources = [*_SOURCES.glob("kernels/*.py"), *_SOURCES.glob("native/*.py")]
    sources += [_SOURCES / name for name in (*_LAYOUTS, "../../collectives/shared_memory.py")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep" / "kernels" / digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # A read-only home, as in many containers: compile at each start.
        return Path(tempfile.mkdtemp(prefix="lockstep-kernels-"))
    return folder
