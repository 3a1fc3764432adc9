from collections import deque

import numpy as np

from lockstep.workers.protocol.messages import Failed, Leave
from lockstep.workers.protocol.steps import StepPlan, StepResult
from lockstep.workers.rank.step_link import StepLink


class Wire:
    def __init__(self, *commands):
        self.commands, self.writes = deque(commands), []

    def wait_readable(self, timeout_s):
        return bool(self.commands)

    def receive(self):
        return self.commands.popleft()

    def send(self, *messages):
        self.writes.append(messages)


def plan(step):
    return StepPlan(1, step, [], np.zeros(0), 0, *np.zeros((4, 0)))


def run(link, steps):
    for _ in range(steps):
        link.send_result(StepResult(1, link.receive().step, 0, [], {}, []))


def test_results_go_together_while_one_plan_is_still_in_hand():
    run(StepLink(wire := Wire(*map(plan, range(6)))), 6)
    assert [[result.step for result in write] for write in wire.writes] == [[0, 1, 2, 3, 4], [5]]
    waits = [result.held_s for result in wire.writes[0]]
    assert waits == sorted(waits, reverse=True) and waits[0] > waits[-1] == 0


def test_nothing_is_held_before_another_kind_of_command_or_after_a_failure():
    run(StepLink(wire := Wire(plan(0), plan(1), Leave(1))), 1)
    assert len(wire.writes) == 1
    run(link := StepLink(wire := Wire(*map(plan, range(4)))), 1)
    link.send(Failed("raised", "a bug"))
    assert [list(map(type, write)) for write in wire.writes] == [[StepResult, Failed]]
