"""Probes of what this machine's cores can do at best: read memory, and multiply and add."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from workers.backends.cpu.kernels.sharing import share
from workers.backends.cpu.native.host import TILE_ROWS
from workers.backends.cpu.native.program import Program, Team
from workers.backends.cpu.native.vectors import LANES, VECTOR, Pointer, at, load, multiply_add, primitive, splat, store

READ_BYTES = 500_000_000
"""More than any last-level cache holds. Were it a power of two, the streams would compete for the same sets."""
_TURNS = 4_000_000


def read_probe(team: Team) -> Program:
    """Return a program that reads `READ_BYTES`."""
    program, values = Program(team), np.ones(READ_BYTES // 4, np.float32)
    program.add(_read, values, len(values) // (4 * LANES), np.zeros(team.threads * LANES, np.float32))
    return program


def arithmetic_probe(team: Team) -> tuple[Program, int]:
    """Return a program that works in registers alone, and its floating-point operations."""
    program = Program(team)
    program.add(_multiply, _TURNS, np.ones((team.threads + 1) * LANES, np.float32))
    return program, 2 * LANES * TILE_ROWS * _TURNS * team.threads


def _read(thread: int, threads: int, values: Pointer, vectors: int, out: Pointer) -> int:
    """Read four streams of so many `vectors` at once, which keeps more loads in flight than one does."""
    first, end = share(thread, threads, vectors)
    total, apart = splat(0), vectors * LANES
    for index in range(first * LANES, end * LANES, LANES):
        here = at(values, index)
        total = total + ((load(here, 0) + load(here, apart)) + (load(here, 2 * apart) + load(here, 3 * apart)))
    store(out, thread * LANES, total)
    return 0


@primitive(VECTOR, types.int64, VECTOR)
def _chains(builder: Any, turns: Any, x: Any) -> Any:
    """Run as many independent sums as hide the latency of one and still fit the registers."""
    sums, start = [], x
    for _ in range(TILE_ROWS):
        sums.append(cgutils.alloca_once_value(builder, start := builder.fadd(start, x)))
    with cgutils.for_range(builder, turns):
        for total in sums:
            builder.store(multiply_add(builder, x, x, builder.load(total)), total)
    for total in sums:
        start = builder.fadd(start, builder.load(total))
    return start


def _multiply(thread: int, threads: int, turns: int, out: Pointer) -> int:
    store(out, thread * LANES, _chains(turns, load(out, threads * LANES)))
    return 0
