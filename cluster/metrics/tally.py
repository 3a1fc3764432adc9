"""Numbers by metric, in a form that can be sent and added up."""

from bisect import bisect_left
from dataclasses import field

from lockstep.cluster.metrics.catalog import Metric
from lockstep.workers.protocol.wire import message


@message
class Tally:
    """Holds only the metrics that have been touched."""

    values: dict[str, dict[str, float]] = field(default_factory=dict)
    """By name, then by the value of the metric's label, which is "" if it has none."""
    histograms: dict[str, list[float]] = field(default_factory=dict)
    """The count of each bucket alone, that of the bucket with no bound, and then the sum."""

    def add(self, metric: Metric, amount: float = 1, label: str = "") -> None:
        values = self.values.setdefault(metric.name, {})
        values[label] = values.get(label, 0) + amount

    def set(self, metric: Metric, value: float) -> None:
        self.values[metric.name] = {"": value}

    def observe(self, metric: Metric, value: float, times: int = 1) -> None:
        if (cells := self.histograms.get(metric.name)) is None:
            cells = self.histograms[metric.name] = self.cells(metric)
        cells[bisect_left(metric.bounds, value)] += times
        cells[-1] += value * times

    def cells(self, metric: Metric) -> list[float]:
        return self.histograms.get(metric.name) or [0] * (len(metric.bounds) + 2)

    def merge(self, other: "Tally") -> None:
        for name, amounts in other.values.items():
            values = self.values.setdefault(name, {})
            for label, amount in amounts.items():
                values[label] = values.get(label, 0) + amount
        for name, added in other.histograms.items():
            cells = self.histograms.setdefault(name, [0] * len(added))
            cells[:] = map(sum, zip(cells, added, strict=True))
