"""Python's collector of cycles, set for a process that makes a few short-lived objects for every token."""

import gc

_ALLOCATIONS_BETWEEN_RUNS = 50_000
"""At the default of 700 it would run in every step, and find nothing: reference counts free those objects."""


def calm_collector() -> None:
    """Call it once the process has started. What exists by then is never walked again."""
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_RUNS)
