"""Runs each test that is marked `triton` in a process apart.

Triton reads TRITON_INTERPRET when it is imported, so one process cannot both interpret and compile, and the
variable must not reach other tests. A module that sets `COMPILES = True` gets a process without it.
Modules share the two processes, as each takes ten seconds to import its libraries.
"""

import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

import pytest

_processes = {}


def _prepare(interpret):
    os.environ["TRITON_INTERPRET"] = "1" if interpret else "0"


def _call(module, function, arguments):
    pytest.register_assert_rewrite(module)
    try:
        pkgutil.resolve_name(f"{module}:{function}")(**arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("triton") is None:
        return None
    interpret = not getattr(pyfuncitem.module, "COMPILES", False)
    if interpret not in _processes:
        _processes[interpret] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (interpret,))
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    call = _processes[interpret].submit(_call, pyfuncitem.module.__name__, pyfuncitem.originalname, arguments)
    try:
        call.result()
    finally:
        if not call.done() or call.exception():  # What a failure leaves behind must not fail the next test.
            _processes.pop(interpret).shutdown(wait=False)
    return True


@pytest.fixture
def checkpoint(request, small_model):
    return small_model(request.param)


@pytest.fixture(scope="session", autouse=True)
def _end_processes():
    yield
    while _processes:
        _processes.popitem()[1].shutdown(cancel_futures=True)
