"""A group's health, and what to do to its ranks after each failure. Time comes in as an argument.

loading ──canary passes──▶ ready ──fault──▶ recovering ──too long, or too often──▶ unhealthy
                             ▲──────────────────┴────────────canary passes─────────────┘
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Literal

from cluster.engine.faults import Fault, root_cause
from workers.wire import message

State = Literal["loading", "ready", "recovering", "unhealthy"]

SUSTAINED_S = 10.0
"""Serving for this long makes the next failure count as a first one."""
MAX_FAILURES_IN_A_ROW = 8
UNHEALTHY_RETRY_S = 30.0
_FAILED_REGROUPS_TO_RESTART = 3
_DEVICE_FAULTS_TO_RETIRE = 3
_DEVICE_MEMORY_S = 3600.0
_INCIDENTS_KEPT = 20


@message
class Incident:
    epoch: int
    kind: str
    cause: str
    action: str


@dataclass(frozen=True)
class Remedy:
    """What to do before forming the next epoch. Dead and frozen ranks are replaced without being named."""

    replace_ranks: frozenset[int]
    retire_ranks: frozenset[int]
    """Their devices are not to be used again."""
    restart_group: bool
    wait_s: float

    def __str__(self) -> str:
        parts = [f"retiring the device of rank {rank}" for rank in sorted(self.retire_ranks)]
        parts += [f"replacing rank {rank}" for rank in sorted(self.replace_ranks - self.retire_ranks)]
        parts.append("restarting every rank" if self.restart_group else "regrouping")
        return ", ".join(parts) + (f" after {self.wait_s:g} s" if self.wait_s else "")


class Recovery:
    def __init__(self, timeout_s: float) -> None:
        self.state: State = "loading"
        self.recoveries = 0
        self.incidents: deque[Incident] = deque(maxlen=_INCIDENTS_KEPT)
        self._timeout_s = timeout_s
        self._since = 0.0
        """When the state last became ready or recovering."""
        self._served = False
        self._failures_in_a_row = self._failed_regroups = 0
        self._device_faults: deque[tuple[float, int]] = deque()

    def canary_passed(self, now: float) -> None:
        self.recoveries += self.state in ("recovering", "unhealthy")
        self.state, self._since, self._served, self._failed_regroups = "ready", now, False, 0

    def step_committed(self) -> None:
        self._served = True

    def failure_explained(self) -> None:
        """A request or a step's size was to blame, so the ranks are not held to account for it."""
        self._failures_in_a_row = max(0, self._failures_in_a_row - 1)

    def has_sustained(self, now: float) -> bool:
        return self.state == "ready" and self._served and now - self._since >= SUSTAINED_S

    def pause(self, now: float) -> None:
        if self.state == "ready":
            self.state, self._since = "recovering", now

    def check_deadline(self, now: float) -> None:
        if self.state == "recovering" and now - self._since > self._timeout_s:
            self.state = "unhealthy"

    def epoch_ended(self, now: float, *, idle: bool) -> None:
        """Call as soon as a fault is seen, before the ranks have been asked what happened."""
        self._served |= idle
        if self.has_sustained(now):
            self._failures_in_a_row = 0
        self._failed_regroups += self.state != "ready"
        self.pause(now)

    def choose_remedy(self, faults: list[Fault], epoch: int, now: float, *, isolating: bool) -> Remedy:
        """Failures spent on `isolating` a request are bounded in number, so they do not count against the group."""
        cause = root_cause(faults)
        self._failures_in_a_row += not isolating
        # An exception with nothing but the canary running cannot be a request's doing.
        unsound = ("device", "raised", "out_of_memory") if self._failed_regroups else ("device",)
        replace = frozenset(
            fault.rank for fault in faults if fault.kind in unsound and fault.rank is not None
        )
        retire = frozenset() if isolating else self._failing_devices(faults, now)
        wait_s = 0.0 if isolating or self._failures_in_a_row < 3 else 2.0 ** (self._failures_in_a_row - 5)
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW or (
            cause.kind == "refused" and self.state == "loading"
        ):
            self.state, wait_s = "unhealthy", UNHEALTHY_RETRY_S
        restart = self._failed_regroups > 0 and self._failed_regroups % _FAILED_REGROUPS_TO_RESTART == 0
        remedy = Remedy(replace, retire, restart, wait_s)
        self.incidents.append(Incident(epoch, cause.kind, str(cause), str(remedy)))
        return remedy

    def _failing_devices(self, faults: list[Fault], now: float) -> frozenset[int]:
        self._device_faults.extend((now, f.rank) for f in faults if f.kind == "device" and f.rank is not None)
        counts = Counter(rank for at, rank in self._device_faults if now - at < _DEVICE_MEMORY_S)
        failing = frozenset(rank for rank, count in counts.items() if count >= _DEVICE_FAULTS_TO_RETIRE)
        self._device_faults = deque(
            (at, rank)
            for at, rank in self._device_faults
            if now - at < _DEVICE_MEMORY_S and rank not in failing
        )
        return failing
