"""The real engine under seeded faults, with simulated ranks, network and clock.

    scenario ─▶ ingress ─▶ controller ─▶ group ─▶ rank ─▶ model        simulation drives them, referee judges

Run `python -m benchmarks.simulator --seeds 10000`. The same seed always gives the same run.
"""
