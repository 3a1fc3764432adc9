"""Throughput and latency, from readings of `/metrics`."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

_LANDMARK = "generation_tokens_total"
"""Whatever stands before this name is the server's `--metrics-prefix`."""


@dataclass(frozen=True)
class Reading:
    """Names have no prefix, and each value is summed over its labels."""

    at_s: float
    totals: dict[str, float]
    buckets: dict[str, dict[float, float]]
    """For each histogram, how many observations were at or under each bound."""

    @classmethod
    def parse(cls, text: str, at_s: float) -> Self:
        """Raise `ValueError` unless `text` holds a Lockstep's or a vLLM's metrics."""
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        prefixes = [sample.name.removesuffix(_LANDMARK) for sample in samples if sample.name.endswith(_LANDMARK)]
        if not prefixes:
            raise ValueError(f"it has no {_LANDMARK}")
        prefix = min(prefixes, key=len)
        totals: defaultdict[str, float] = defaultdict(float)
        buckets: defaultdict[str, defaultdict[float, float]] = defaultdict(lambda: defaultdict(float))
        for sample in samples:
            if sample.name.startswith(prefix):
                name = sample.name.removeprefix(prefix)
                if "le" in sample.labels:
                    buckets[name.removesuffix("_bucket")][float(sample.labels["le"])] += sample.value
                else:
                    totals[name] += sample.value
        return cls(at_s, dict(totals), {name: dict(counts) for name, counts in buckets.items()})

    def rate(self, name: str, earlier: Self) -> float | None:
        """Return the rise a second, or None if the counter is missing or was reset."""
        rise = self.totals.get(name, -1) - earlier.totals.get(name, 0)
        return rise / (self.at_s - earlier.at_s) if rise >= 0 and self.at_s > earlier.at_s else None

    def quantile(self, name: str, share: float, earlier: Self | None = None) -> float | None:
        """Estimate it as Prometheus does, over what was observed after `earlier`. None if nothing was."""
        before = earlier.buckets.get(name, {}) if earlier else {}
        counts = sorted((bound, count - before.get(bound, 0)) for bound, count in self.buckets.get(name, {}).items())
        if not counts or not counts[-1][1] or any(count < 0 for _, count in counts):
            return None
        wanted, low, below = share * counts[-1][1], 0.0, 0.0
        for bound, count in counts:
            if count >= wanted and math.isfinite(bound):
                return low + (bound - low) * (wanted - below) / (count - below)
            if math.isfinite(bound):
                low, below = bound, count
        return low
