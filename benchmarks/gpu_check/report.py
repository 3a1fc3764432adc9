"""What a check is, and how the results of all are shown."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.workers.protocol.config import Device

Figures = dict[str, Any]


class Setting(NamedTuple):
    device: Device
    folder: Path
    """For this part's files. It is removed afterwards."""
    given: dict[str, Path]
    """Files of other servers' times, by what was timed."""
    stack: ExitStack
    """For what several checks share. It is closed after the last."""


class Check(NamedTuple):
    name: str
    measure: Callable[[], Figures]
    """It fails by raising."""


class MissedTargetError(Exception):
    """The check ran, and its figures are worth keeping."""

    def __init__(self, reason: str, figures: Figures) -> None:
        super().__init__(reason)
        self.figures = figures


@dataclass(frozen=True)
class Result:
    name: str
    ok: bool
    seconds: float
    figures: Figures = field(default_factory=dict)
    error: str | None = None


def held_to(figures: Figures, targets: dict[str, bool], card: str) -> Figures:
    """Return `figures`, or raise if a target is not met. The targets are an H100's, so they bind only there."""
    missed = [target for target, met in targets.items() if not met]
    if missed and "H100" in card:
        raise MissedTargetError(f"missed: {'; '.join(missed)}", figures)
    return figures


def table(results: Iterable[Result]) -> str:
    rows = [("check", "", "seconds", "figures")]
    for result in results:
        notes = [f"{name}={_short(value)}" for name, value in result.figures.items()]
        if result.error:
            notes.append(" ".join(result.error.split())[:300])
        rows.append((result.name, "ok" if result.ok else "FAILED", f"{result.seconds:.1f}", "  ".join(notes)))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:<{width}}  {ok:<6}  {seconds:>7}  {notes}" for name, ok, seconds, notes in rows)


def _short(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return str(value)
