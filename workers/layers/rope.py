"""Rotary position embeddings: from frequencies to tables."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LongRope:
    """The frequencies that replace the usual ones, at every position, in a sequence longer than `short_context`."""

    short_context: int
    frequencies: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = field(repr=False)
    """Radians a position, for each pair that rotates."""
    scale: float = 1.0
    """Multiplies the cosines and sines."""
    long: LongRope | None = None
    context: int = 0
    """The positions that the scaling says it reaches, if it says."""

    def table(self, max_model_len: int, switch: int | None) -> NDArray[np.float32]:
        """Return [rows, 2 x frequencies]: each position's cosines, then its sines.

        A table `width` wide rotates a head's value `i` with its value `i + width / 2`, and none from `width` on.
        With a `switch`, the rows for sequences of up to that length come first, and those for longer ones follow.
        """
        if switch is None:
            return self._rows(self.frequencies, max_model_len)
        long = (self.long or self).frequencies
        return np.concatenate([self._rows(self.frequencies, switch), self._rows(long, max_model_len)])

    def _rows(self, frequencies: tuple[float, ...], length: int) -> NDArray[np.float32]:
        """The angle is rounded to float32 first, as it was when the model was trained."""
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(frequencies, np.float32)).astype(np.float64)
        return np.asarray(self.scale * np.concatenate([np.cos(angles), np.sin(angles)], axis=1), np.float32)


def first_rotation_row(switch: int | None, tokens: int) -> int:
    """Return the row of a table at which a sequence of so many `tokens` finds position 0."""
    return switch if switch is not None and tokens > switch else 0
