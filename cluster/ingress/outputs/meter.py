"""What only an ingress knows of a job: how long its client waited, and how each sequence ended for it."""

import time
from collections.abc import Mapping

from lockstep.cluster.ingress.outputs.choice import Choice
from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.ingress_counts import ANY_GROUP, IngressCounts
from lockstep.cluster.metrics.tally import Tally


class JobMeter:
    """A sequence counts for the group that had it last."""

    def __init__(self, counts: IngressCounts, arrived: float) -> None:
        self.groups: Mapping[str, str] = {}
        """The stream's own record, by the id of the sequence."""
        self.first_token_s: float | None = None
        """Of the choice that began first."""
        self._counts, self._arrived = counts, arrived

    @property
    def group_ids(self) -> list[str]:
        return sorted(set(self.groups.values()))

    def began(self, choice: Choice) -> None:
        choice.first_token_s = time.monotonic() - self._arrived
        self.first_token_s = self.first_token_s or choice.first_token_s
        self._tally(choice).observe(catalog.FIRST_TOKEN, choice.first_token_s)

    def finished(self, choice: Choice, reason: str) -> None:
        tally, total_s, tokens = self._tally(choice), time.monotonic() - self._arrived, choice.completion_tokens
        tally.add(catalog.FINISHED, label=reason)
        tally.observe(catalog.END_TO_END, total_s)
        tally.observe(catalog.PROMPT_LENGTH, len(choice.prompt.tokens))
        tally.observe(catalog.REPLY_LENGTH, tokens)
        tally.observe(catalog.PARAM_MAX_TOKENS, choice.prompt.max_tokens)
        if tokens > 1:
            tally.observe(catalog.TIME_PER_TOKEN, (total_s - choice.first_token_s) / (tokens - 1))

    def cut_short(self, choice: Choice, *, failed: bool) -> None:
        """Its times are left out: they would make a failing server look fast."""
        self._tally(choice).add(catalog.FINISHED, label="error" if failed else "abort")

    def answered(self, choices: list[Choice], n: int) -> None:
        """Take every choice of the job, `n` for each prompt."""
        for start in range(0, len(choices), n):
            tally, own = self._tally(choices[start]), choices[start : start + n]
            tally.observe(catalog.PARAM_N, n)
            tally.observe(catalog.LONGEST_REPLY, max(choice.completion_tokens for choice in own))

    def _tally(self, choice: Choice) -> Tally:
        return self._counts.tally(self.groups.get(choice.id, ANY_GROUP))
