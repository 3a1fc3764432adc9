"""Readers of flags' values, for argparse."""

import argparse
import math
from collections.abc import Callable


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number from 1 up, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if 0 < _number(text) < math.inf:
        return float(text)
    raise argparse.ArgumentTypeError(f"it must be a number of seconds above 0, not {text!r}")


def number_within(
    low: float, high: float, *, with_low: bool = False, with_high: bool = False
) -> Callable[[str], float]:
    def read(text: str) -> float:
        value = _number(text)
        if low < value < high or (with_low and value == low) or (with_high and value == high):
            return value
        bounds = f"{'at least' if with_low else 'above'} {low:g}"
        bounds += "" if high == math.inf else f" and {'at most' if with_high else 'below'} {high:g}"
        raise argparse.ArgumentTypeError(f"it must be a number that is {bounds}, not {text!r}")

    return read


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
