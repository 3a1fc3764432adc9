"""What can end an epoch."""

from dataclasses import dataclass
from typing import Literal, get_args

from lockstep.workers.protocol.wire import message

State = Literal["loading", "ready", "recovering", "unhealthy"]
"""A group's health."""

FaultKind = Literal[
    "controller",
    "refused",
    "died",
    "frozen",
    "device",
    "digest",
    "out_of_memory",
    "raised",
    "no_room",
    "collective",
    "aborted",
]
"""Causes before their effects: when one rank dies, the others see only a broken collective."""


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    reason: str
    rank: int | None = None

    def __str__(self) -> str:
        return self.reason if self.rank is None else f"rank {self.rank}: {self.reason}"


def root_cause(faults: list[Fault]) -> Fault:
    return min(faults, key=lambda fault: get_args(FaultKind).index(fault.kind))


@message
class Incident:
    """The end of an epoch, as `/cluster` shows it."""

    epoch: int
    kind: str
    cause: str
    action: str
