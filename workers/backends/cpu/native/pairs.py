"""Dot products of 16-bit integers, which a 32-bit lane holds in pairs, and a way to take them with fewer multiplies.

Winograd's identity folds two products into one: `x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1`. What it
subtracts belongs to a row alone or to a column alone, so a tile hardly pays for it. Folding two lines of every
three keeps two multipliers and two adders equally busy. Sums wrap around, so the result is exactly the plain one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lockstep.workers.backends.cpu.native.host import MULTIPLIES_PAIRS, PANEL_COLUMNS
from lockstep.workers.backends.cpu.native.vectors import (
    F32,
    I16,
    I32,
    I64,
    broadcast,
    call,
    constant,
    join,
    pick_lanes,
    primitive,
    read,
    split,
)

FOLD_LINES = 3
"""A segment goes in runs of so many lines, of which the first two are folded. Lines left over are not."""

_LANES = PANEL_COLUMNS // 2
_WORDS, _HALVES = ir.VectorType(I32, _LANES), ir.VectorType(I16, 2 * _LANES)
_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def add_pair_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Take each 32-bit lane of `a` and `b` as two 16-bit integers. LLVM makes one instruction of it if it can."""
    if total.type.count > _LANES:
        parts = zip(*(split(builder, vector, _LANES) for vector in (a, b, total)), strict=True)
        return join(builder, [add_pair_products(builder, *part) for part in parts])
    total = builder.add(total, _pair_products(builder, a, b))
    if not MULTIPLIES_PAIRS:
        return total
    # Empty assembly keeps the sums in this order. LLVM would put them off, and spill the terms that then wait.
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], side_effect=True)


def add_folded_products(builder: Any, x: list[Any], w: list[Any], total: Any) -> Any:
    """Add the products of two lines of `x` and `w`, and in excess those of `x`'s two lines and of `w`'s."""
    x0, x1, w0, w1 = (builder.bitcast(vector, _HALVES) for vector in (*x, *w))
    return add_pair_products(builder, builder.add(x0, w1), builder.add(x1, w0), total)


def folded_lines(builder: Any, lines: Any) -> Any:
    return builder.sub(lines, builder.urem(lines, I64(FOLD_LINES)))


@primitive(types.float32, None, types.int64)
def row_correction(builder: Any, segment: Any, lines: Any) -> Any:
    """Return the bits of the integer that cancels a staged segment's excess. It reads up to a vector beyond."""
    if segment[1] != types.int16:
        return F32(0)
    words, end = builder.bitcast(segment[0], I32.as_pointer()), folded_lines(builder, lines)
    step, zero = _LANES - _LANES % FOLD_LINES, constant(_WORDS, 0)
    starts = ir.Constant(_WORDS, [lane if lane in range(0, step, FOLD_LINES) else 2**30 for lane in range(_LANES)])
    total = cgutils.alloca_once_value(builder, zero)
    with cgutils.for_range_slice(builder, I64(0), end, I64(step)) as (line, _):
        products = _pair_products(builder, *(read(builder, words, builder.add(line, I64(i)), _WORDS) for i in (0, 1)))
        left = broadcast(builder, builder.trunc(builder.sub(end, line), I32), _LANES)
        kept = builder.select(builder.icmp_signed("<", starts, left), products, zero)
        builder.store(builder.sub(builder.load(total), kept), total)
    return builder.bitcast(call(builder, f"llvm.vector.reduce.add.v{_LANES}i32", I32, builder.load(total)), F32)


def _pair_products(builder: Any, a: Any, b: Any) -> Any:
    halves = builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)
    if MULTIPLIES_PAIRS:
        return call(builder, _PAIR_PRODUCTS[_LANES], _WORDS, *halves)
    products = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * _LANES)) for each in halves))
    return builder.add(*(pick_lanes(builder, range(first, 2 * _LANES, 2), products) for first in (0, 1)))
