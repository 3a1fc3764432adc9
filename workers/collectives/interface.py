"""What every collective has in common. One lives for one epoch."""

from typing import Protocol


class Collective(Protocol):
    def close(self) -> None:
        """Let go at once, whatever state the peers are in."""
