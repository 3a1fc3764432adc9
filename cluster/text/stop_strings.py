"""Finds stop strings in text that arrives in pieces, and holds back what might become one."""


class StopStrings:
    def __init__(self, stops: list[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._include_stop = include_stop
        self._held = ""
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """Return the text that is now safe to send. Once `found` is set, that was the last of it."""
        text = self._held + piece
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(matches)
            self._held = ""
            return text[:start] + self.found if self._include_stop else text[:start]
        start = self._start_of_partial_stop(text)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_partial_stop(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
