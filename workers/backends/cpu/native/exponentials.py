"""Exponentials of vectors, which give the same bits in every lane."""

import math
from typing import Any

from lockstep.workers.backends.cpu.native.vectors import (
    FLOATS,
    INTS,
    VECTOR,
    constant,
    larger,
    multiply_add,
    primitive,
    smaller,
)


@primitive(VECTOR, VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """e**x, within 2 units in the last place. It is 0 below -80, so that no slow denormal follows from it."""

    def floats(value: float) -> Any:
        return constant(FLOATS, value)

    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to an integer and leaves that integer in the low bits.
    clamped = larger(builder, floats(-80), smaller(builder, floats(80), x))
    shifted = multiply_add(builder, clamped, floats(1 / math.log(2)), floats(1.5 * 2**23))
    n = builder.fsub(shifted, floats(1.5 * 2**23))
    r = multiply_add(builder, n, floats(-355 / 512), clamped)
    r = multiply_add(builder, n, floats(355 / 512 - math.log(2)), r)
    series = floats(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(builder, series, r, floats(1 / math.factorial(power)))
    exponent = builder.shl(builder.add(builder.bitcast(shifted, INTS), constant(INTS, 127)), constant(INTS, 23))
    result = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, floats(-80)), floats(0), result)


@primitive(VECTOR, VECTOR)
def exp2_negative(builder: Any, x: Any) -> Any:
    """2**x for x <= 0, in two thirds of the steps of `exp`. It is exactly 1 at 0, and 0 below -64."""
    return _exp2(builder, x, [math.log(2) ** power / math.factorial(power) for power in range(7)], -64)


@primitive(VECTOR, VECTOR)
def rough_exp2_negative(builder: Any, x: Any) -> Any:
    """The same within 3e-6 of its size, by the best polynomial of degree 4. It is 0 below -32."""
    return _exp2(builder, x, [1, 0.693124193, 0.240240986, 0.0559064276, 0.00958285345], -32)


def _exp2(builder: Any, x: Any, coefficients: list[float], lowest: float) -> Any:
    rounder = constant(FLOATS, 1.5 * 2**23 + 127)
    shifted = builder.fadd(x, rounder)
    r = builder.fsub(x, builder.fsub(shifted, rounder))
    series, *terms = (constant(FLOATS, coefficient) for coefficient in reversed(coefficients))
    for term in terms:
        series = multiply_add(builder, series, r, term)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, INTS), constant(INTS, 23)), FLOATS)
    vanishes = builder.fcmp_ordered("<", x, constant(FLOATS, lowest))
    return builder.select(vanishes, constant(FLOATS, 0), builder.fmul(series, power))
