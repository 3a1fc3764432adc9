"""Finding the request that breaks a step, without blaming one that was only there when a rank died.

Whoever is in a failed step is a suspect until it has been computed past the point where it failed. A first
failure restricts nothing. When suspects fail again they are split in two, and the halves run by themselves,
until one request fails alone, more than once. Each split halves the suspects, so one bad request in a batch of
n costs at most log2(n), rounded up, plus 1, plus its `lone_failures_to_blame`.
"""

from collections import deque
from dataclasses import dataclass, field

from lockstep.cluster.engine.recovery.health import DEVICE_FAULTS_TO_RETIRE
from lockstep.cluster.protocol.faults import Fault, FaultKind


def lone_failures_to_blame(kind: FaultKind) -> int:
    """A death or a freeze has more innocent causes than an exception. A device is replaced before it is believed."""
    return {"raised": 2, "device": DEVICE_FAULTS_TO_RETIRE + 1}.get(kind, 3)


@dataclass
class _Suspect:
    cleared_at: int = 0
    """How many tokens it must have computed."""
    lone_failures: list[FaultKind] = field(default_factory=list)


class Isolation:
    def __init__(self) -> None:
        self._suspects: dict[str, _Suspect] = {}
        self._cohorts: deque[set[str]] = deque()
        self.accused: tuple[str, Fault] | None = None
        """To be failed, if the next canary shows that the ranks themselves are sound."""

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def cohort(self) -> set[str] | None:
        """The only requests that may run now, or None if all may."""
        return self._cohorts[0] if self._cohorts else None

    def keeps_failing_alone(self, request_id: str) -> bool:
        return request_id in self._suspects and len(self._suspects[request_id].lone_failures) > 1

    def record_failure(self, involved: dict[str, int], cause: Fault) -> bool:
        """Take the requests of the failed steps, with their planned ends. Return whether any had failed before."""
        repeated = [request_id for request_id in involved if request_id in self._suspects]
        for request_id, end in involved.items():
            suspect = self._suspects.setdefault(request_id, _Suspect())
            suspect.cleared_at = max(end, suspect.cleared_at)
        if len(involved) == 1:
            self._record_lone_failure(next(iter(involved)), cause)
        if repeated:
            # The rest of the cohort stays apart, or the splits that it has been through would be lost.
            rest = self._cohorts.popleft().difference(repeated) if self._cohorts else set()
            middle = len(repeated) // 2
            self._cohorts.extendleft(filter(None, (rest, set(repeated[middle:]), set(repeated[:middle]))))
        return bool(repeated)

    def excuse_lone_failures(self) -> None:
        """The canary failed too, so those failures proved nothing about any request."""
        for suspect in self._suspects.values():
            suspect.lone_failures.clear()
        self.accused = None

    def record_progress(self, request_id: str, computed: int) -> None:
        if (suspect := self._suspects.get(request_id)) is not None and computed >= suspect.cleared_at:
            self.forget(request_id)

    def forget(self, request_id: str) -> None:
        if self._suspects.pop(request_id, None) is not None:
            self._cohorts = deque(rest for cohort in self._cohorts if (rest := cohort - {request_id}))
            if self.accused is not None and self.accused[0] == request_id:
                self.accused = None

    def _record_lone_failure(self, request_id: str, cause: Fault) -> None:
        kinds = self._suspects[request_id].lone_failures
        kinds.append(cause.kind)
        # What a device did is no evidence that the request kills or raises, nor the other way round.
        alike = sum((kind == "device") == (cause.kind == "device") for kind in kinds)
        if alike >= lone_failures_to_blame(cause.kind):
            self.accused = (request_id, cause)
