"""Memory that holds either floats or fixed point, as its pointer's type says.

A float32 word is one value. An int32 word is two neighbouring values, as 16-bit multiples of some scale.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lockstep.workers.backends.cpu.native.vectors import I16, I32, I64, INTS, LANES, VECTOR, constant, primitive, write

_INT = types.int64


def rounded(builder: Any, vector: Any) -> Any:
    """Return 16-bit integers: adding 1.5 * 2**23 leaves the nearest one in the low bits."""
    bits = builder.bitcast(builder.fadd(vector, constant(vector.type, 1.5 * 2**23)), INTS)
    return builder.trunc(bits, ir.VectorType(I16, LANES))


@primitive(types.boolean, None)
def is_fixed(_: Any, words: Any) -> Any:
    """This is known when a kernel is compiled, so a branch on it is free."""
    return ir.IntType(1)(words[1] == types.int32)


@primitive(None, None, None)
def retyped(builder: Any, like: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer[0], like[0].type)


@primitive(types.void, None, _INT, _INT, VECTOR, _INT)
def put(builder: Any, words: Any, stride: Any, index: Any, vector: Any, count: Any) -> None:
    """Store at most `count` lanes as the values from `index` on, in words that are `stride` apart."""
    if words[1] == types.int32:
        vector = builder.bitcast(rounded(builder, vector), ir.VectorType(I32, LANES // 2))
        index, count = builder.ashr(index, I64(1)), builder.ashr(builder.add(count, I64(1)), I64(1))

    def put_word(lane: Any) -> None:
        write(builder, words[0], builder.mul(builder.add(index, lane), stride), builder.extract_element(vector, lane))

    with builder.if_else(builder.icmp_signed("<", count, I64(vector.type.count))) as (some, whole):
        with some, cgutils.for_range(builder, count) as loop:
            put_word(loop.index)
        with whole, builder.if_else(builder.icmp_signed("==", stride, I64(1))) as (together, apart):
            with together:
                write(builder, words[0], index, vector)
            with apart:
                for lane in range(vector.type.count):
                    put_word(I64(lane))
