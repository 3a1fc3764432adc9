"""A vector of 16 float32 values for Numba kernels, which LLVM maps onto whatever registers the host has.

The width is the same on every host and nothing is reassociated, so a sum's order depends only on
positions. A pointer's type says how its values are stored: float32 as itself, float16 as uint16, and
bfloat16 as int16.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer: TypeAlias = Any
Vector: TypeAlias = Any

LANES = 16

F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))
VECTOR = _VectorType()


def primitive(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels.

    `takes` are Numba types, to which arguments are converted. None takes a pointer of any type, which
    arrives as (value, type of its elements); as `returns` it stands for the first argument's type.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], takes, strict=True)
            values = [
                (value, kind.dtype) if wanted is None else context.cast(builder, value, kind, wanted)
                for value, kind, wanted in given
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if returns is types.void else result

        def typer(_: Any, *kinds: Any) -> Any:
            return (returns or kinds[0])(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return define


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def constant(vector_type: Any, value: float) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, lanes), None))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def read(builder: Any, pointer: Any, offset: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), value_type.as_pointer()), align=1)


def write(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


def read_floats(builder: Any, source: Any, offset: Any, lanes: int) -> Any:
    """Load a vector, and widen it to float32."""
    (pointer, stored), floats = source, ir.VectorType(F32, lanes)
    if stored == types.uint16:
        return builder.fpext(read(builder, pointer, offset, ir.VectorType(ir.HalfType(), lanes)), floats)
    if stored == types.int16:
        bits = builder.zext(read(builder, pointer, offset, ir.VectorType(I16, lanes)), ir.VectorType(I32, lanes))
        return builder.bitcast(builder.shl(bits, constant(bits.type, 16)), floats)
    assert stored == types.float32
    return read(builder, pointer, offset, floats)


def pick_lanes(builder: Any, lanes: Iterable[int], vector: Any, second: Any = None) -> Any:
    """The lanes of `second` are numbered on from those of `vector`."""
    picks = list(lanes)
    return builder.shuffle_vector(vector, second or vector, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def split(builder: Any, vector: Any, lanes: int) -> list[Any]:
    return [pick_lanes(builder, range(first, first + lanes), vector) for first in range(0, vector.type.count, lanes)]


def join(builder: Any, vectors: list[Any]) -> Any:
    """There must be a power of two of them."""
    if (half := len(vectors) // 2) == 0:
        return vectors[0]
    low, high = join(builder, vectors[:half]), join(builder, vectors[half:])
    return pick_lanes(builder, range(2 * low.type.count), low, high)


def larger(builder: Any, a: Any, b: Any) -> Any:
    """A NaN in `b` comes through."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = combine(*split(builder, vector, half))
    return builder.extract_element(vector, I32(0))


def _define_operator(python_operator: Any, instruction: str) -> None:
    type_callable(python_operator)(lambda _: lambda a, b: VECTOR if a == b == VECTOR else None)
    lower_builtin(python_operator, VECTOR, VECTOR)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(None, None, types.int64)
def at(builder: Any, pointer: Any, offset: Any) -> Any:
    """Return the pointer `offset` elements further on."""
    return builder.gep(pointer[0], [offset])


@intrinsic  # type: ignore[untyped-decorator]
def record_at(_: Any, records: Any, index: Any) -> Any:
    """Return a view of one record of an array of them."""
    return records.dtype(records, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


def emit_prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    line = builder.bitcast(builder.gep(pointer, [offset]), ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


@primitive(types.void, None, types.int64)
def prefetch(builder: Any, source: Any, offset: Any) -> None:
    """Start to bring a line into the second-level cache. Any address is safe."""
    emit_prefetch(builder, source[0], offset)


@primitive(VECTOR, None, types.int64)
def load(builder: Any, source: Any, offset: Any) -> Any:
    return read_floats(builder, source, offset, LANES)


@primitive(types.void, None, types.int64, VECTOR)
def store(builder: Any, target: Any, offset: Any, vector: Any) -> None:
    assert target[1] == types.float32
    write(builder, target[0], offset, vector)


@primitive(VECTOR, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value, LANES)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return multiply_add(builder, a, b, c)


@primitive(VECTOR, VECTOR, VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return larger(builder, a, b)


@primitive(VECTOR, VECTOR, types.int64, types.float32)
def keep_first(builder: Any, vector: Any, count: Any, fill: Any) -> Any:
    """Replace the lanes from `count` on, whatever they hold, with `fill`."""
    lanes = ir.Constant(INTS, list(range(LANES)))
    kept = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32), LANES))
    return builder.select(kept, vector, broadcast(builder, fill, LANES))


@primitive(VECTOR, VECTOR, types.int64, types.float32)
def keep_bits(builder: Any, vector: Any, bits: Any, fill: Any) -> Any:
    """Replace each lane whose bit is not set with `fill`."""
    lanes = ir.Constant(INTS, [1 << lane for lane in range(LANES)])
    chosen = builder.and_(lanes, broadcast(builder, builder.trunc(bits, I32), LANES))
    return builder.select(builder.icmp_unsigned("==", chosen, lanes), vector, broadcast(builder, fill, LANES))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def where_at_least(builder: Any, vector: Any, floor: Any, value: Any) -> Any:
    """Return `value` in the lanes where `vector >= floor`, and 0 in the rest."""
    return builder.select(builder.fcmp_ordered(">=", vector, floor), value, constant(FLOATS, 0))


@primitive(types.boolean, VECTOR, types.float32)
def any_at_least(builder: Any, vector: Any, floor: Any) -> Any:
    mask = builder.fcmp_ordered(">=", vector, broadcast(builder, floor, LANES))
    return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0))


@primitive(types.boolean, VECTOR)
def all_finite(builder: Any, vector: Any) -> Any:
    mask = builder.fcmp_unordered("!=", builder.fsub(vector, vector), constant(FLOATS, 0))
    return builder.icmp_unsigned("==", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0))


@primitive(types.float32, VECTOR)
def sum_lanes(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@primitive(types.float32, VECTOR)
def max_lanes(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda a, b: larger(builder, a, b))


@primitive(types.float32, types.int32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, F32)


def padded(count: int) -> int:
    """Return a row length that a vector may overrun `count` in, and that spreads rows over the cache's sets."""
    return (-(-count // (2 * LANES)) * 2 + 1) * LANES
