"""Readings in Prometheus's text format, and in JSON for the status page."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric as Family

from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.catalog import Metric
from lockstep.cluster.metrics.relay import Reading
from lockstep.cluster.protocol.faults import State
from lockstep.cluster.protocol.messages import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATES = (*get_args(State), "draining", "stopping", "lost")


def as_text(readings: list[Reading], prefix: str, model_name: str) -> bytes:
    return generate_latest(_Collector(readings, prefix, model_name))


def as_json(readings: list[Reading]) -> dict[str, Any]:
    tallies = {reading.id: reading.snapshot.tally for reading in readings if reading.snapshot}
    return {"bounds": {metric.name: metric.bounds for metric in catalog.ALL if metric.bounds}, "groups": tallies}


class _Collector:
    def __init__(self, readings: list[Reading], prefix: str, model_name: str) -> None:
        self._readings, self._prefix, self._model = sorted(readings), prefix, {"model_name": model_name}
        self._answered = [(self._labels(one), one.snapshot) for one in self._readings if one.snapshot]

    def collect(self) -> Iterator[Family]:
        yield from self._group_states()
        info = Family(self._prefix + "cache_config_info", "The KV cache's settings, as labels.", "gauge")
        for labels, snapshot in self._answered:
            info.add_sample(info.name, labels | snapshot.cache_config, 1)
        yield info
        for metric in catalog.ALL:
            family = Family(self._prefix + metric.name, metric.help, metric.kind)
            for labels, snapshot in self._answered:
                (_add_histogram if metric.kind == "histogram" else _add_values)(family, metric, labels, snapshot)
            yield family

    def _group_states(self) -> Iterator[Family]:
        ready = Family(self._prefix + "num_groups_ready", "Groups that can generate now.", "gauge")
        ready.add_sample(ready.name, self._model, sum(reading.state == "ready" for reading in self._readings))
        yield ready
        states = Family(self._prefix + "group_state", "1 for the state that the group is in.", "gauge")
        for reading in self._readings:
            for state in _STATES:
                states.add_sample(states.name, self._labels(reading) | {"state": state}, int(state == reading.state))
        yield states

    def _labels(self, reading: Reading) -> dict[str, str]:
        return self._model | {"engine": reading.id}


def _add_values(family: Family, metric: Metric, labels: dict[str, str], snapshot: Snapshot) -> None:
    name = family.name + "_total" * (metric.kind == "counter")
    for label, value in (dict.fromkeys(metric.values, 0.0) | snapshot.tally.values.get(metric.name, {})).items():
        family.add_sample(name, labels | {metric.label: label} if metric.label else labels, value)


def _add_histogram(family: Family, metric: Metric, labels: dict[str, str], snapshot: Snapshot) -> None:
    *counts, total = snapshot.tally.cells(metric)
    for bound, count in zip(metric.bounds, accumulate(counts), strict=False):
        if metric.bounds is not catalog.TOKEN_BOUNDS or bound <= snapshot.max_model_len:
            family.add_sample(family.name + "_bucket", labels | {"le": str(float(bound))}, count)
    family.add_sample(family.name + "_bucket", labels | {"le": "+Inf"}, sum(counts))
    family.add_sample(family.name + "_count", labels, sum(counts))
    family.add_sample(family.name + "_sum", labels, total)
