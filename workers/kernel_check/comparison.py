"""Running one case on a back end and on the reference, and judging the difference."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lockstep.workers.backends import HARNESSES
from lockstep.workers.backends.harness import Harness
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.planning.precision import compute_dtype_name
from lockstep.workers.weights import Array

_TOLERANCES = {"float32": 2e-4, "fixed point": 3e-3, "float16": 8e-3, "bfloat16": 6e-2, "fp8": 6e-2}
"""Several times what rounding does, and a small part of what a wrong index or a lost term does."""

Case = Callable[[Harness, RankContext], Sequence[Array]]
"""Gives the same inputs to any harness, and returns the results."""


class Check(NamedTuple):
    operation: str
    run: Callable[[RankContext], object]
    """It fails by raising."""


class MismatchError(Exception):
    """A kernel ran, and its result is not the definition's."""


def reference_context(context: RankContext) -> RankContext:
    """The definition is computed on the same device, in float32."""
    return replace(context, config=replace(context.config, backend="reference", dtype="float32"))


def open_harness(context: RankContext) -> Harness:
    harness: Harness = pkgutil.resolve_name(HARNESSES[context.config.backend])(context)
    return harness


def compare_case(
    case: Case, context: RankContext, *, reads_cache: bool = False, roundings: int = 1, least_tolerance: float = 0.0
) -> float:
    """`roundings` counts the steps of the operation that each may round."""
    results = []
    for each in (context, reference_context(context)):
        with closing(open_harness(each)) as harness, harness.running():
            results.append(case(harness, context))
    return compare(
        results[0], results[1], max(least_tolerance, roundings * tolerance(context, reads_cache=reads_cache))
    )


def tolerance(context: RankContext, *, reads_cache: bool = False) -> float:
    config = context.config
    if config.backend == "cpu":
        return _TOLERANCES["float32" if config.dtype == "float32" else "fixed point"]
    fp8 = reads_cache and config.kv_cache_dtype == "fp8"
    return _TOLERANCES["fp8" if fp8 else compute_dtype_name(context.spec, config)]


def compare(found: Sequence[Array], expected: Sequence[Array], allowed: float) -> float:
    """Raise `MismatchError`, or return the largest error as a share of what is `allowed`.

    Integers must be equal. A float's error is relative to its own size plus the typical size in its row.
    """
    largest = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            raise MismatchError(f"its result has the shape {ours.shape}, where PyTorch's has {theirs.shape}")
        if theirs.dtype.kind != "f":
            errors = np.where(ours == theirs, 0, np.inf)
        else:
            typical = np.sqrt(np.square(theirs).mean(-1, keepdims=True))
            errors = np.nan_to_num(abs(ours - theirs) / (abs(theirs) + typical + 1e-6) / allowed, nan=np.inf)
        worst = errors.argmax()
        if errors.flat[worst] > 1:
            raise MismatchError(f"it gave {ours.flat[worst]:.6g}, where PyTorch gives {theirs.flat[worst]:.6g}")
        largest = max(largest, float(errors.flat[worst]))
    return largest
