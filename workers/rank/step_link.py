"""A rank's end of its step connection. See `lockstep.cluster.engine.bursts` for why it may hold results back."""

import time
from collections import deque
from dataclasses import replace
from typing import Any

from lockstep.workers.protocol.connection import Connection
from lockstep.workers.protocol.steps import StepPlan, StepResult

_PLANS_IN_HAND = 2
"""With fewer, the controller must hear of the results, or the rank would run out of plans."""


class StepLink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.may_hold = True
        """Not in a pipeline, whose next plan waits for each result."""
        self._commands: deque[Any] = deque()
        self._held: list[tuple[StepResult, float]] = []

    def wait_readable(self, timeout_s: float) -> bool:
        return bool(self._commands) or self._connection.wait_readable(timeout_s)

    def receive(self) -> Any:
        return self._commands.popleft() if self._commands else self._connection.receive()

    def send(self, *messages: object) -> None:
        """Send the held results first."""
        held, self._held, now = self._held, [], time.monotonic()
        self._connection.send(*(replace(result, held_s=now - since) for result, since in held), *messages)

    def send_result(self, result: StepResult) -> None:
        while self.may_hold and len(self._commands) < _PLANS_IN_HAND and self._connection.wait_readable(0):
            self._commands.append(self._connection.receive())
        if len(self._commands) >= _PLANS_IN_HAND and all(isinstance(each, StepPlan) for each in self._commands):
            self._held.append((result, time.monotonic()))
        else:
            self.send(result)
