"""How many groups the load calls for. Serve copies this module to its own controller, so it imports none of ours."""

from typing import Any

DEMAND = "demand"
_TARGET = 0.8
"""The share of a group that is meant to be in use."""
_MOST_DEMAND = 2 * _TARGET
"""One decision at most doubles the groups, as a burst can queue far more than lasts."""


def demand(*, running: int, waiting: int, max_running: int, kv_use: float) -> float:
    """Return the groups' worth of work that one group has. A queue shows it to be full, whatever it is full of."""
    if waiting:
        return min(1 + waiting / max(running, 1), _MOST_DEMAND)
    return max(kv_use, running / max_running)


def groups_needed(context: Any) -> tuple[float, dict[str, Any]]:
    """A Serve autoscaling policy. Serve averages each group's demand, and applies the delays and the bounds."""
    demands = (context.aggregated_metrics or {}).get(DEMAND, {})
    needed = round(sum(demands.values()) / _TARGET, 6)
    if len(demands) < context.target_num_replicas:  # A group is still loading, and will take its share.
        needed = min(needed, context.target_num_replicas)
    return needed, {}
