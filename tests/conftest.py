import gc
import os
import re
import signal
from pathlib import Path

import pytest

from tests import scheduling
from tests.restored_logging import restored_logging

TESTS = Path(__file__).parent
SLOW_FOLDERS = ("benchmarks", "end_to_end", "helm")
SLOW_NAMES = re.compile(
    r"\b(LocalGroup|group_of|ProcessLauncher|subprocess|spawn|schemathesis|tests\.programs|tests\.\w+\.browser"
    r"|tests\.metrics\.deployment)\b"
)
"""A file that names one of these starts ranks or other programs, or fuzzes a server."""
QUICK_ANYWAY = ("controller/test_stopping.py", "deploy/compatibility/test_names.py")
"""These take requests through a real ingress, router, controller and rank, which no other quick test does."""
THRIFTY_LIBRARIES = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1", "TRITON_DISABLE_LINE_INFO": "1"}
"""There are more processes than cores, so no idle thread may spin. Nothing reads a kernel's line numbers."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tier that is for use between edits")


def pytest_configure(config):
    os.environ.update(THRIFTY_LIBRARIES)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # As under nohup. Servers would inherit that, but no handler.
        signal.signal(signal.SIGHUP, lambda *_: None)
    if gone := [name for name in QUICK_ANYWAY if not (TESTS / name).exists()]:
        raise pytest.UsageError(f"tests/conftest.py lists {gone[0]}, which does not exist")


def pytest_ignore_collect(collection_path, config):
    """A new test file is in the quick tier unless what it uses shows that it is slow."""
    if not config.getoption("quick") or not collection_path.match("test_*.py"):
        return None
    path = collection_path.relative_to(TESTS)
    is_slow = path.parts[0] in SLOW_FOLDERS or SLOW_NAMES.search(collection_path.read_text("utf-8"))
    return True if is_slow and path.as_posix() not in QUICK_ANYWAY else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=scheduling.place_in_order)
    gc.freeze()  # Millions of the libraries' objects, which each full collection would walk.


def pytest_xdist_make_scheduler(config, log):
    return scheduling.TwoLanes(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """A test that runs the command in this process would otherwise redirect the logs of all that follow."""
    with restored_logging():
        yield
