"""How far ahead the engine plans, on a simulated device whose steps take 10 ms."""

import pytest

from lockstep.cluster.engine.config import BurstLimits, Speculation
from tests.engine.rig import Rig, request


def depths(rig, steps):
    found = []
    for _ in range(steps):
        rig.now += 0.010
        rig.step()
        found.append(len(rig.in_flight))
    return found


def rig_with(*requests, **settings):
    rig = Rig(**{"num_blocks": 512, "max_model_len": 256, "bursts": BurstLimits(0.045)} | settings)
    rig.add(*requests)
    return rig


def test_a_lone_stream_earns_steps_by_its_length_up_to_the_time_allowed():
    rig = rig_with(stream := request(1, 4, 80))
    found = depths(rig, 80)
    assert [found[step] for step in (3, 10, 20, 30, 40, 70, 79)] == [2, 3, 4, 5, 6, 6, 0]
    rig.assert_answered(stream)


def test_a_new_request_is_in_the_next_plan_and_ends_the_burst():
    rig = rig_with(stream := request(1, 4, 80))
    depths(rig, 40)
    rig.add(other := request(2, 9, 5))
    assert depths(rig, 8) == [6, 5, 4, 3, 2, 2, 2, 2]
    depths(rig, 32)
    rig.assert_answered(stream, other)


@pytest.mark.parametrize(
    ("streams", "settings"),
    [(5, {}), (1, {"bursts": None}), (1, {"bursts": BurstLimits(0.009)}), (1, {"speculation": Speculation()})],
)
def test_there_is_no_burst_with_many_streams_slow_steps_or_speculation(streams, settings):
    rig = rig_with(*(request(number + 1, 4, 200) for number in range(streams)), **settings)
    assert max(depths(rig, 30)) == 2
