import pytest

from benchmarks.control_plane import host
from benchmarks.control_plane.device import SimulatedRunner, save_config
from lockstep.cluster.engine.engine import Engine


def test_time_in_the_engine_and_time_in_the_runner_are_told_apart(tmp_path, monkeypatch):
    spent_s = []

    def make_cost(owner, name, seconds):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (spent_s.append(seconds), method(*arguments))[1])

    monkeypatch.setattr(host.time, "thread_time", lambda: sum(spent_s))
    make_cost(Engine, "commit", 1e-6)
    make_cost(SimulatedRunner, "launch", 7e-6)
    load = host.Load(running=1, waiting=0, prompt_tokens=41, output_tokens=10, blocks=64)
    rig = host.Rig(save_config(tmp_path, host.POSITIONS), load)
    rig.run(200)
    cost = rig.cost()
    assert (cost.engine_a_step, cost.host_a_step, cost.host_a_decode) == pytest.approx((1, 8, 8))
    assert cost.host_a_token < 8 / 2  # A prefill's tokens share one step.
