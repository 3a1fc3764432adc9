"""Prompt lookup: propose that a sequence goes on as it did the last time that it ended in the same few tokens.

A draft token is accepted only if it equals the token that is sampled at its position. Sampling is a pure function of
the logits and the position, so drafts change how many steps a text takes, and never the text.
"""

from lockstep.cluster.engine.config import Speculation

_LONGEST_PAUSE = 32


class NgramProposer:
    """One sequence's. Its drafts grow after a hit, shrink after a miss, and pause while it only misses."""

    def __init__(self, config: Speculation) -> None:
        self._config = config
        self._text = ""
        """A character for each token, as strings are searched at C's speed."""
        self._source: int | None = None
        """Where the token that is expected next stands in the text."""
        self._reach = -(-config.tokens // 2)
        self._pause = self._resume_at = 0

    def propose(self, tokens: list[int]) -> list[int]:
        """Return what may follow `tokens`, which only ever grow."""
        if len(tokens) < self._resume_at:
            return []
        if len(tokens) > len(self._text):
            self._follow("".join(map(chr, tokens[len(self._text) :])))
        if self._source is None:
            return []
        # A copy that runs into its own output repeats.
        return (tokens[self._source : self._source + self._reach] * self._reach)[: self._reach]

    def learn(self, proposed: int, accepted: int, length: int) -> None:
        """Note that `accepted` of `proposed` tokens were right, which left the sequence with `length` tokens."""
        self._reach = (
            min(2 * self._reach, self._config.tokens) if accepted == proposed else max(accepted, self._reach // 2, 1)
        )
        self._pause = 0 if accepted else min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._resume_at = length + self._pause // 2

    def _follow(self, new: str) -> None:
        self._text = text = self._text + new
        if self._source is not None and text.startswith(new, self._source):
            self._source += len(new)
            return
        self._source = None
        for size in range(self._config.shortest_match, min(self._config.longest_match, len(text) - 1) + 1):
            if (found := text.rfind(text[-size:], 0, self._source or len(text) - 1)) < 0:
                return
            self._source = found + size
