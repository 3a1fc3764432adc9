"""What every collective has in common. One lives for one epoch."""

from typing import Any, Protocol


class Collective(Protocol):
    def close(self) -> None:
        """Let go at once, whatever state the peers are in."""


class StageLink(Collective, Protocol):
    """Carries rows one way, from a rank to the one in its place in the next pipeline stage. Both know their shape."""

    def send(self, rows: Any) -> None: ...

    def receive(self, rows: Any) -> None:
        """Fill `rows`."""
