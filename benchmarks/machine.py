"""Probes of what this machine's cores can do at best: read memory, and multiply and add."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.host import PANEL_COLUMNS
from lockstep.workers.backends.cpu.native.pairs import add_pair_products
from lockstep.workers.backends.cpu.native.program import Program, Team
from lockstep.workers.backends.cpu.native.vectors import (
    F32,
    I32,
    I64,
    LANES,
    Pointer,
    at,
    load,
    multiply_add,
    primitive,
    read,
    splat,
    store,
    write,
)

READ_BYTES = 500_000_000
"""More than any last-level cache holds. Were it a power of two, the streams would compete for the same sets."""
_TURNS = 2_000_000
_CHAINS, _REGISTER_LANES = 12, PANEL_COLUMNS // 2
"""As many independent sums as hide the latency of one and still fit the registers."""


def read_probe(team: Team) -> Program:
    """Return a program that reads `READ_BYTES`."""
    program, values = Program(team), np.ones(READ_BYTES // 4, np.float32)
    program.add(_read, values, len(values) // (4 * LANES), np.zeros(team.threads * LANES, np.float32))
    return program


def arithmetic_probe(team: Team, fixed_point: bool = False) -> tuple[Program, int]:
    """Return a program that works in registers alone, on float32 or on 16-bit integers, and its operations."""
    program, size = Program(team), _CHAINS * _REGISTER_LANES
    program.add(_multiply, _TURNS, np.zeros(team.threads * size, np.int32 if fixed_point else np.float32))
    return program, (4 if fixed_point else 2) * size * _TURNS * team.threads


def _read(thread: int, threads: int, values: Pointer, vectors: int, out: Pointer) -> int:
    """Read four streams of so many `vectors` at once, which keeps more loads in flight than one does."""
    first, end = share(thread, threads, vectors)
    total, apart = splat(0), vectors * LANES
    for index in range(first * LANES, end * LANES, LANES):
        here = at(values, index)
        total = total + ((load(here, 0) + load(here, apart)) + (load(here, 2 * apart) + load(here, 3 * apart)))
    store(out, thread * LANES, total)
    return 0


@primitive(types.void, types.int64, None)
def _chains(builder: Any, turns: Any, memory: Any) -> None:
    """Each sum is a factor of its own next term, or the compiler would take integer products out of the loop."""
    element, step = (I32, add_pair_products) if memory[1] == types.int32 else (F32, multiply_add)
    places = [I64(chain * _REGISTER_LANES) for chain in range(_CHAINS)]
    starts = [read(builder, memory[0], place, ir.VectorType(element, _REGISTER_LANES)) for place in places]
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, turns):
        for total in sums:
            before = builder.load(total)
            builder.store(step(builder, before, starts[0], before), total)
    for place, total in zip(places, sums, strict=True):
        write(builder, memory[0], place, builder.load(total))


def _multiply(thread: int, threads: int, turns: int, memory: Pointer) -> int:
    _chains(turns, at(memory, thread * _CHAINS * _REGISTER_LANES))
    return 0
