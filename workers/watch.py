"""The two words that a rank's step thread and control thread share."""

import numpy as np

from lockstep.workers.errors import AbortedError

ABORTED, PROGRESS = 0, 1
"""Indexes in `Watch.words`."""


class Watch:
    """An abort flag that every wait checks, and a count of work done. Native code reads `words` directly."""

    def __init__(self) -> None:
        self.words = np.zeros(2, np.int64)

    @property
    def progress(self) -> int:
        return int(self.words[PROGRESS])

    def set_aborted(self, aborted: bool) -> None:
        self.words[ABORTED] = aborted

    def check(self) -> None:
        if self.words[ABORTED]:
            raise AbortedError("the controller ended the epoch")

    def advance(self) -> None:
        """Count an operation as finished, and stop here if the epoch is over."""
        self.words[PROGRESS] += 1
        self.check()
