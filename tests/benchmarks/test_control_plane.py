from benchmarks.control_plane import host
from benchmarks.control_plane.device import save_config


def test_the_real_engine_and_runner_are_timed_over_a_simulated_device(tmp_path):
    load = host.Load(running=4, waiting=4, prompt_tokens=40, output_tokens=10, blocks=64)
    rig = host.Rig(save_config(tmp_path, host.POSITIONS), load)
    rig.run(50)
    cost = rig.cost()
    assert 0 < cost.engine_a_step < cost.host_a_step
    assert cost.host_a_token < cost.host_a_decode
