"""What only an ingress knows of a request: how long its client waited, and how each sequence ended for it."""

import time
from collections.abc import Mapping

from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.relay import ANY_GROUP, MetricsRelay
from lockstep.cluster.metrics.tally import Tally
from lockstep.cluster.protocol.request import Request


class RequestMeter:
    """A sequence counts for the group that had it last."""

    def __init__(self, courier: MetricsRelay, arrived: float) -> None:
        self.groups: Mapping[str, str] = {}
        """By the id of the sequence."""
        self._courier, self._arrived = courier, arrived
        self._first_token_s: dict[str, float] = {}

    @property
    def first_token_s(self) -> float | None:
        return min(self._first_token_s.values(), default=None)

    @property
    def group_ids(self) -> list[str]:
        return sorted(set(self.groups.values()))

    def began(self, request_id: str) -> None:
        self._first_token_s[request_id] = waited_s = time.monotonic() - self._arrived
        self._tally(request_id).observe(catalog.FIRST_TOKEN, waited_s)

    def finished(self, request: Request, reason: str, tokens: int) -> None:
        tally, total_s = self._tally(request.id), time.monotonic() - self._arrived
        tally.add(catalog.FINISHED, label=reason)
        tally.observe(catalog.END_TO_END, total_s)
        tally.observe(catalog.PROMPT_LENGTH, request.prompt_len)
        tally.observe(catalog.REPLY_LENGTH, tokens)
        tally.observe(catalog.PARAM_MAX_TOKENS, request.max_tokens)
        if tokens > 1:
            tally.observe(catalog.TIME_PER_TOKEN, (total_s - self._first_token_s[request.id]) / (tokens - 1))

    def cut_short(self, request_id: str, *, failed: bool) -> None:
        """Its times are left out: they would make a failing server look fast."""
        self._tally(request_id).add(catalog.FINISHED, label="error" if failed else "abort")

    def answered(self, request_id: str, lengths: list[int], n: int) -> None:
        """Take the token count of every choice, `n` for each prompt, and the id of any of them."""
        tally = self._tally(request_id)
        for start in range(0, len(lengths), n):
            tally.observe(catalog.PARAM_N, n)
            tally.observe(catalog.LONGEST_REPLY, max(lengths[start : start + n]))

    def _tally(self, request_id: str) -> Tally:
        return self._courier.tally(self.groups.get(request_id, ANY_GROUP))
