"""How many tokens a step may compute: fewer once memory has run out, and more again as time passes."""

FIRST_PATIENCE_S = 10.0
_MAX_PATIENCE_S = 3600.0


class StepBudget:
    """A shortage may pass, so the budget doubles back. Each time that proves too much, the next try waits longer."""

    def __init__(self, limit: int) -> None:
        self.tokens = self._limit = limit
        self._patience_s = FIRST_PATIENCE_S
        self._changed_at = 0.0
        self._on_trial = False

    def shrink(self, failed_tokens: int, now: float) -> None:
        if self._on_trial:
            held = now - self._changed_at > _MAX_PATIENCE_S
            self._patience_s = FIRST_PATIENCE_S if held else min(2 * self._patience_s, _MAX_PATIENCE_S)
        self.tokens, self._changed_at, self._on_trial = failed_tokens // 2, now, False

    def regrow(self, now: float) -> None:
        if self.tokens < self._limit and now - self._changed_at >= self._patience_s:
            self.tokens, self._changed_at, self._on_trial = min(2 * self.tokens, self._limit), now, True

    def restore(self) -> None:
        self.tokens = self._limit
