import math
from types import SimpleNamespace

import pytest

from lockstep.cluster.controller.autoscaling import DEMAND, demand, groups_needed

IDLE = {"running": 0, "waiting": 0, "kv_use": 0}
HALF = IDLE | {"running": 50}


@pytest.mark.parametrize(
    ("groups", "target", "needed"),
    [
        ([IDLE, IDLE], 2, 0),
        ([HALF, HALF], 2, 2),
        ([HALF, IDLE], 2, 1),
        ([IDLE | {"running": 3, "kv_use": 0.95}], 1, 2),
        ([IDLE | {"running": 3, "waiting": 1}], 1, 2),
        ([IDLE | {"running": 3, "waiting": 5000}] * 3, 3, 6),
        ([IDLE | {"running": 3, "waiting": 5000}] * 2, 3, 3),
        ([IDLE], 2, 0),
    ],
    ids=["idle", "steady", "light", "cache full", "a queue", "a burst at most doubles", "one loads", "one has no room"],
)
def test_groups_follow_the_queue_and_the_kv_cache(groups, target, needed):
    demands = {index: demand(**load, max_running=100) for index, load in enumerate(groups)}
    context = SimpleNamespace(aggregated_metrics={DEMAND: demands}, target_num_replicas=target)
    assert math.ceil(groups_needed(context)[0]) == needed
