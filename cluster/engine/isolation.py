"""Finding the request that breaks a step, without blaming one that was only there when a rank died.

Whoever is in a failed step is a suspect until it has been computed past the point where it failed. A first
failure restricts nothing. When suspects fail again they are split in two, and the halves run by themselves,
until one request fails alone, more than once. Each split halves the suspects, so one bad request in a batch of
n costs at most log2(n), rounded up, plus 4 failures.
"""

from collections import Counter, deque

from cluster.engine.faults import FaultKind

_LONE_RAISES_TO_BLAME = 2
_LONE_FAILURES_TO_BLAME = 3
"""A death or a freeze has more innocent causes than an exception."""


class Isolation:
    def __init__(self) -> None:
        self._suspects: dict[str, int] = {}
        """How many tokens each must have computed to be cleared."""
        self._cohorts: deque[set[str]] = deque()
        self._lone_failures: Counter[str] = Counter()
        self.accused: str | None = None
        """To be failed, if the next canary shows that the ranks themselves are sound."""

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def cohort(self) -> set[str] | None:
        """The only requests that may run now, or None if all may."""
        return self._cohorts[0] if self._cohorts else None

    def is_isolated(self, request_id: str) -> bool:
        return any(request_id in cohort for cohort in self._cohorts)

    def record_failure(self, involved: dict[str, int], kind: FaultKind) -> bool:
        """Take the requests of the failed steps, with their planned ends. Return whether any had failed before."""
        repeated = [request_id for request_id in involved if request_id in self._suspects]
        for request_id, end in involved.items():
            self._suspects[request_id] = max(end, self._suspects.get(request_id, 0))
        if len(involved) == 1:
            (alone,) = involved
            self._lone_failures[alone] += 1
            if self._lone_failures[alone] >= (
                _LONE_RAISES_TO_BLAME if kind == "raised" else _LONE_FAILURES_TO_BLAME
            ):
                self.accused = alone
        if repeated:
            if self._cohorts:
                self._cohorts.popleft()
            middle = len(repeated) // 2
            self._cohorts.extendleft(set(half) for half in (repeated[middle:], repeated[:middle]) if half)
        return bool(repeated)

    def excuse_lone_failures(self) -> None:
        """The canary failed too, so those failures proved nothing about any request."""
        self._lone_failures.clear()
        self.accused = None

    def record_progress(self, request_id: str, computed: int) -> None:
        if computed >= self._suspects.get(request_id, computed + 1):
            self.forget(request_id)

    def forget(self, request_id: str) -> None:
        if self._suspects.pop(request_id, None) is not None:
            self._lone_failures.pop(request_id, None)
            self._cohorts = deque(rest for cohort in self._cohorts if (rest := cohort - {request_id}))
            if self.accused == request_id:
                self.accused = None
