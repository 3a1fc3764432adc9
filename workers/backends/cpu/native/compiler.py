"""From a kernel's Python source to the address of machine code, by way of a cache on disk.

A kernel is a plain function `(thread, threads, *arguments) -> int`, compiled for the types that it is
called with. Its arguments are integers and pointers. It returns 0, or a reason to stop the program.
"""

import functools
import hashlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numba
from filelock import FileLock

from lockstep.workers.cache_home import cache_home

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_OUR_IMPORT = re.compile(r"^from (lockstep[\w.]*) import (\(.*?\)|.*?$)", re.MULTILINE | re.DOTALL)


def subroutine(function: F) -> F:
    """Make `function` callable from kernels. It is compiled and cached as part of each."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


@functools.cache
def compile_kernel(function: Callable[..., int], argument_types: tuple[Any, ...]) -> Any:
    """Return a `cfunc`, whose `address` stays valid for the life of the process."""
    signature = numba.int64(numba.int64, numba.int64, *argument_types)
    with _cache(function):
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


@contextmanager
def _cache(function: Callable[..., int]) -> Iterator[None]:
    """Point Numba at our folder. The lock spares ranks from all compiling a kernel, and racing on its index."""
    folder = cache_folder(function.__module__)
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        with FileLock(folder / f"{function.__name__}.lock"):
            yield
    finally:
        numba.config.CACHE_DIR = before


@functools.cache
def cache_folder(module: str) -> Path:
    """Numba looks only at a kernel's own file, so its folder is named after that and all of ours that it imports."""
    digest = hashlib.sha256("".join(map(_source, sorted(made_from(module)))).encode()).hexdigest()[:16]
    folder = cache_home() / "kernels" / digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # A read-only home, as in many containers: compile at each start.
        return Path(tempfile.mkdtemp(prefix="lockstep-kernels-"))
    return folder


def made_from(module: str) -> set[str]:
    found, unread = set(), [module]
    while unread:
        if (name := unread.pop()) in sys.modules and name not in found:
            found.add(name)
            for origin, names in _OUR_IMPORT.findall(_source(name)):
                unread += [origin, *(f"{origin}.{each}" for each in re.findall(r"\w+", names))]
    return found


@functools.cache
def _source(module: str) -> str:
    return Path(sys.modules[module].__file__ or "").read_text("utf-8")
