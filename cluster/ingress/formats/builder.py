"""Collects the reasoning, text and tool calls that a format reads, until they are sent."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class CallDelta:
    """What one tool call has gained. A call ends before the next begins, and before any more text."""

    index: int
    """Counts the choice's calls from 0."""
    id: str | None
    """With `name`, in a call's first delta and no other."""
    name: str | None
    arguments: str
    """The pieces join to the text of a JSON object, unless the call was cut short."""


class ReplyBuilder:
    """All reasoning must come before the rest. Without `parallel_calls`, calls after the first are dropped."""

    def __init__(self, new_call_id: Callable[[], str], *, parallel_calls: bool, is_reasoning: bool) -> None:
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.is_reasoning = is_reasoning
        """The format sets this. Tokens are counted as reasoning while it is true."""
        self.is_in_call = False
        """Whether a call has begun, and has neither ended nor been abandoned."""
        self._new_call_id, self._parallel_calls = new_call_id, parallel_calls
        self._calls: list[CallDelta] = []
        self._call_count = 0
        self._has_broken_call = False

    @property
    def has_whole_calls(self) -> bool:
        return self._call_count > 0 and not (self._has_broken_call or self.is_in_call)

    def begin_call(self, name: str) -> None:
        """The client may see the call from here on, so it can no longer turn out to be text."""
        self.is_in_call = True
        self._call_count += 1
        if self._keeps_call:
            self._calls.append(CallDelta(self._call_count - 1, self._new_call_id(), name, ""))

    def add_arguments(self, json_text: str) -> None:
        if json_text and self._keeps_call:
            if not self._calls:
                self._calls.append(CallDelta(self._call_count - 1, None, None, ""))
            self._calls[-1].arguments += json_text

    def end_call(self) -> None:
        self.is_in_call = False

    def abandon_call(self) -> None:
        """Note that the call under way, if there is one, will never be whole."""
        self._has_broken_call |= self.is_in_call
        self.is_in_call = False

    def drain(self) -> tuple[str, str, list[CallDelta]]:
        """Return the reasoning, text and calls gained since the last time."""
        gained = "".join(self.reasoning), "".join(self.text), self._calls
        self.reasoning.clear()
        self.text.clear()
        self._calls = []
        return gained

    @property
    def _keeps_call(self) -> bool:
        return self._parallel_calls or self._call_count == 1
