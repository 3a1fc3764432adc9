"""How native threads wait for each other: spin briefly, then yield, then sleep, and never without a limit."""

import ctypes
import time
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.vectors import I32, I64, Pointer, primitive
from lockstep.workers.watch import ABORTED, Watch

OK, STOPPED_BY_ABORT, TIMED_OUT = 0, 1, 2
"""What a wait, and so a kernel, returns."""

_YIELD, _SLEEP, _CLOCK, _CLOCK_ID, _ABORT_FLAG, _TIMEOUT_NS, _GET_CORE = range(7)
_SPINS = 2000
_YIELDING_NS = 20_000_000
_SLEEP_US = 200


def make_patience(watch: Watch, timeout_s: float) -> NDArray[np.int64]:
    """Return what `wait_for` needs. libc's addresses are passed in, as cached code cannot hold them."""
    libc = ctypes.CDLL(None)
    functions = [ctypes.cast(f, ctypes.c_void_p).value for f in (libc.sched_yield, libc.usleep, libc.clock_gettime)]
    get_core = ctypes.cast(getattr(libc, "sched_getcpu", 0), ctypes.c_void_p).value or 0
    abort_flag = watch.words[ABORTED:].ctypes.data
    return np.array([*functions, time.CLOCK_MONOTONIC, abort_flag, int(timeout_s * 1e9), get_core], np.int64)


def _call_address(builder: Any, address: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(I32, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@primitive(types.int64, None, types.int64)
def load_acquire(builder: Any, words: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(words[0], [index]), "acquire", 8)


@primitive(types.int64, None, types.int64)
def increment(builder: Any, words: Any, index: Any) -> Any:
    """Add one, and publish all earlier writes to whoever sees it. Return what was there before."""
    return builder.atomic_rmw("add", builder.gep(words[0], [index]), I64(1), "acq_rel")


@primitive(types.int64, types.int64)
def _peek(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "monotonic", 8)


@primitive(types.void, types.int64)
def _yield(builder: Any, sched_yield: Any) -> None:
    _call_address(builder, sched_yield)


@primitive(types.void, types.int64)
def _sleep(builder: Any, usleep: Any) -> None:
    _call_address(builder, usleep, I32(_SLEEP_US))


@primitive(types.int64, types.int64, types.int32)
def _now_ns(builder: Any, clock_gettime: Any, clock: Any) -> Any:
    with builder.goto_entry_block():
        timespec = builder.alloca(I64, 2)
    _call_address(builder, clock_gettime, clock, timespec)
    seconds, nanoseconds = (builder.load(builder.gep(timespec, [I32(field)])) for field in (0, 1))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive(types.int32, types.int64)
def _get_core(builder: Any, sched_getcpu: Any) -> Any:
    return _call_address(builder, sched_getcpu)


@subroutine
def current_core(patience: Pointer) -> int:
    """Where the system cannot say, all seem to be on core 0."""
    return _get_core(patience[_GET_CORE]) if patience[_GET_CORE] else 0


@subroutine
def is_aborted(patience: Pointer) -> bool:
    return bool(_peek(patience[_ABORT_FLAG]))


@subroutine
def wait_for(words: Pointer, index: int, target: int, patience: Pointer, spinning_ns: int) -> int:
    """Wait until `words[index] >= target`, and keep the core for at least `spinning_ns`."""
    for _ in range(_SPINS):
        if load_acquire(words, index) >= target:
            return OK
    began = _now_ns(patience[_CLOCK], patience[_CLOCK_ID])
    while load_acquire(words, index) < target:
        waited = _now_ns(patience[_CLOCK], patience[_CLOCK_ID]) - began
        if is_aborted(patience):
            return STOPPED_BY_ABORT
        if waited > patience[_TIMEOUT_NS]:
            return TIMED_OUT
        if waited > _YIELDING_NS:
            _sleep(patience[_SLEEP])
        elif waited >= spinning_ns:
            _yield(patience[_YIELD])
    return OK
