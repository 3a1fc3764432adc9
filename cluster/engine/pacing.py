"""What steps have taken, and so how many prefill tokens one can take before it slows its decodes too much."""

import math

_PREFILL_TIME = 1.05
"""What one prompt may add to a step, as a part of the decodes' own time. Streams then keep over half their speed."""
_FEWEST_TOKENS = 16
"""A chunk reads all of its prompt's cache, however short it is. So smaller shares are saved up over several steps."""
_DECODES_ALONE_EVERY = 12
"""Streams slow down as they grow. Unless some steps time them alone, that would be put down to the prefill."""
_SMOOTHING = 0.4


class StepTimes:
    def __init__(self) -> None:
        self.decode_s = self._token_s = 0.0
        self._busy_since: float | None = None
        self._steps, self._saved_tokens = 0, 0.0

    def take_tokens_a_prompt(self) -> float:
        """Return the next step's share. There is no limit until steps with and without a prefill have been timed."""
        if not self._token_s:
            return math.inf
        if self._steps % _DECODES_ALONE_EVERY == 0:
            return 0
        self._saved_tokens += _PREFILL_TIME * self.decode_s / self._token_s
        if self._saved_tokens < _FEWEST_TOKENS:
            return 0
        tokens, self._saved_tokens = round(self._saved_tokens), 0.0
        return tokens

    def record_step(self, prefill_tokens: int, now: float, *, next_is_queued: bool, share: float = 1) -> None:
        """A step is timed only if the ranks had it when the one before ended. A stage worked `share` of the time."""
        self._steps += 1
        began, self._busy_since = self._busy_since, now if next_is_queued else None
        if began is None or now == began:
            return
        step_s = share * (now - began)
        if prefill_tokens == 0:
            self.decode_s = _smoothed(self.decode_s, step_s)
        elif self.decode_s:
            added_s = max(step_s - self.decode_s, step_s / 10)
            self._token_s = _smoothed(self._token_s, added_s / prefill_tokens)


def _smoothed(mean: float, value: float) -> float:
    """One stall can no more than double the value that is taken."""
    return mean + _SMOOTHING * (min(value, 2 * mean) - mean) if mean else value
