"""One seed's run: inject faults, let them stop, and demand an end."""

from collections import Counter
from random import Random

from tests.simulator.controller import Controller
from tests.simulator.ingress import Ingress
from tests.simulator.referee import Referee
from tests.simulator.scenario import draw_cache_resets, draw_scenario

_MAX_TURNS = 20_000


def simulate(seed: int, stages: int | None = None) -> Counter[str]:
    """Return a tally of what happened. A broken promise raises `AssertionError`."""
    rng, tally = Random(seed), Counter[str]()
    scenario = draw_scenario(rng, stages or Random(f"stages {seed}").choice([1, 1, 1, 1, 2, 3, 4]))
    tally["seeds over the wire"] += scenario.over_wire
    referee = Referee(scenario, tally)
    controller = Controller(scenario, rng, referee, tally)
    ingress = Ingress(scenario, controller, tally)
    injections, last_arrival = list(scenario.injections), max(client.arrives_at for client in scenario.clients)
    cache_resets = draw_cache_resets(Random(f"resets {seed}"), scenario.clients)
    for turn in range(_MAX_TURNS):
        if turn in cache_resets:
            ingress.reset_prefix_cache(cache_resets[turn])
        for client in scenario.clients:
            if turn == client.arrives_at:
                ingress.open(client.requests)
            elif turn == client.leaves_at:
                for request in client.requests:
                    ingress.cancel(request.id)
        if injections and rng.random() < scenario.injection_rate:
            if (injection := injections.pop()) == "lose_controller":
                tally["controllers lost"] += 1
                referee.start_afresh()
                controller = Controller(scenario, rng, referee, tally, orphans=controller.die())
                ingress.move_to(controller)
            else:
                controller.inject(injection)
        controller.turn()
        if rng.random() < 0.5:
            ingress.turn()
        if turn >= last_arrival and not ingress.streams and controller.idle:
            controller.check_empty()
            return tally
    raise AssertionError(f"requests {list(ingress.streams)} never ended; the group is {controller.engine.state}")
