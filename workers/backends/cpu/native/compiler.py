"""From a kernel's Python source to the address of machine code, by way of a cache on disk.

A kernel is a plain function `(thread, threads, *arguments) -> int`, compiled for the types that it is
called with. Its arguments are integers and pointers. It returns 0, or a reason to stop the program.
"""

import functools
import hashlib
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import numba
from filelock import FileLock
from numba.core.caching import UserProvidedCacheLocator

from lockstep.workers.cache_home import cache_home
from lockstep.workers.cache_seals import read_sealed, seal

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_NUMBA_FILES = "*/*.nb[ic]"
_ONE_AT_A_TIME = threading.Lock()
"""Numba has one cache folder for the whole process."""
_OUR_IMPORT = re.compile(r"^from (lockstep[\w.]*) import (\(.*?\)|.*?$)", re.MULTILINE | re.DOTALL)
_AT_IMPORT = {path: path.read_bytes() for path in Path(__file__).parents[3].rglob("*.py")}
"""An upgrade may change the files before a spare compiles. Its kernels must not be cached as the new version's."""


class _Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Finds a kernel wherever its source lies, as in each Ray job's own copy. `cache_folder` stands for the content."""

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self:
        return cls(py_func, py_file)

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return "numba"

    def get_source_stamp(self) -> None:
        return None


def subroutine(function: F) -> F:
    """Make `function` callable from kernels. It is compiled and cached as part of each."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


@functools.cache
def compile_kernel(function: Callable[..., int], argument_types: tuple[Any, ...]) -> Any:
    """Return a `cfunc`, whose `address` stays valid for the life of the process."""
    signature = numba.int64(numba.int64, numba.int64, *argument_types)
    name = f"{function.__name__}-{hashlib.sha256(str(signature).encode()).hexdigest()[:16]}"
    try:
        with _ONE_AT_A_TIME, _cache(cache_folder(function.__module__) / name):
            return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except OSError:  # The disk is full, something else stands where a file should, or the source has changed.
        return numba.cfunc(signature, **_OPTIONS)(function)


@contextmanager
def _cache(folder: Path) -> Iterator[None]:
    """Point Numba at a folder for one kernel, in which nothing is damaged: it would unpickle and run whatever is there.

    The lock spares ranks from all compiling the kernel, and racing on its index.
    """
    config = numba.config
    before = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(folder), f"{__name__}._Locator"
    try:
        folder.mkdir(exist_ok=True)
        with FileLock(folder / "lock"):
            if _unsealed(folder):
                for path in folder.glob(_NUMBA_FILES):
                    path.unlink()
            yield
            for path in _unsealed(folder):
                seal(path)
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = before


def _unsealed(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_NUMBA_FILES) if read_sealed(path) is None]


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
    path = Path(sys.modules[module].__file__ or "")
    source = path.read_bytes()
    if source != _AT_IMPORT.get(path, source):
        raise OSError(f"{path} has changed since this process started")
    return source.decode()
