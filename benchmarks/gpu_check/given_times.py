"""Other servers' times, from CSV files that the user names."""

import csv
from pathlib import Path

from benchmarks.gpu_check.card import card_name
from benchmarks.gpu_check.report import Figures, Setting, held_to

_ALLOWED_RATIO = 1.1


def best_given(path: Path | None, columns: tuple[str, ...], **row_values: object) -> float | None:
    """Return the least time in the columns whose names end in one of `columns`, over the rows with those values."""
    if path is None:
        return None
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [
            row for row in csv.DictReader(file) if all(row[name] == str(value) for name, value in row_values.items())
        ]
    return min(
        (float(time) for row in rows for name, time in row.items() if time and name.endswith(columns)), default=None
    )


def beside_given(figures: Figures, given_us: float | None, setting: Setting) -> Figures:
    if given_us is None:
        return figures
    ratio = figures["us"] / given_us
    target = {f"within {_ALLOWED_RATIO}x of the given time": ratio <= _ALLOWED_RATIO}
    return held_to({"ratio": ratio, "given_us": given_us} | figures, target, card_name(setting.device))
