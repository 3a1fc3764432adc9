"""The groups' metrics in Prometheus's text format, and in JSON for the status page."""

from collections.abc import Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric as Family
from typing_extensions import TypedDict

from lockstep.cluster.metrics import catalog
from lockstep.cluster.metrics.catalog import Metric
from lockstep.cluster.metrics.snapshot import GroupMetrics
from lockstep.cluster.metrics.tally import Tally
from lockstep.cluster.protocol.faults import State

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATES = (*get_args(State), "draining", "stopping", "lost")


class Stats(TypedDict):
    """Each histogram's buckets, and each group's counts."""

    bounds: dict[str, tuple[float, ...]]
    groups: dict[str, Tally]


def as_text(groups: list[GroupMetrics], prefix: str, model_name: str) -> bytes:
    return generate_latest(_Collector(groups, prefix, model_name))


def as_json(groups: list[GroupMetrics]) -> Stats:
    """A group with a part missing is left out, as the page would take that part for a fall to zero."""
    tallies = {}
    for group in groups:
        if group.snapshot and group.of_ingresses:
            tallies[group.id] = tally = Tally()
            tally.merge(group.snapshot.tally)
            tally.merge(group.of_ingresses)
    return {"bounds": {metric.name: metric.bounds for metric in catalog.ALL if metric.bounds}, "groups": tallies}


class _Collector:
    def __init__(self, groups: list[GroupMetrics], prefix: str, model_name: str) -> None:
        self._groups, self._prefix, self._model = sorted(groups), prefix, {"model_name": model_name}
        self._answered = [(self._labels(one), one.snapshot, one.of_ingresses) for one in self._groups if one.snapshot]

    def collect(self) -> Iterator[Family]:
        yield from self._group_states()
        info = Family(self._prefix + "cache_config_info", "The KV cache's settings, as labels.", "gauge")
        for labels, snapshot, _ in self._answered:
            info.add_sample(info.name, labels | snapshot.cache_config, 1)
        yield info
        for metric in catalog.ALL:
            family = Family(self._prefix + metric.name, metric.help, metric.kind)
            for labels, snapshot, of_ingresses in self._answered:
                tally = snapshot.tally if metric in catalog.OF_CONTROLLERS else of_ingresses
                if tally and metric.kind == "histogram":
                    _add_histogram(family, metric, labels, tally, snapshot.max_model_len)
                elif tally:
                    _add_values(family, metric, labels, tally)
            yield family

    def _group_states(self) -> Iterator[Family]:
        ready = Family(self._prefix + "num_groups_ready", "Groups that can generate now.", "gauge")
        ready.add_sample(ready.name, self._model, sum(group.state == "ready" for group in self._groups))
        yield ready
        states = Family(self._prefix + "group_state", "1 for the state that the group is in.", "gauge")
        for group in self._groups:
            for state in _STATES:
                states.add_sample(states.name, self._labels(group) | {"state": state}, int(state == group.state))
        yield states

    def _labels(self, group: GroupMetrics) -> dict[str, str]:
        return self._model | {"engine": group.id}


def _add_values(family: Family, metric: Metric, labels: dict[str, str], tally: Tally) -> None:
    name = family.name + "_total" * (metric.kind == "counter")
    for label, value in (dict.fromkeys(metric.values, 0.0) | tally.values.get(metric.name, {})).items():
        family.add_sample(name, labels | {metric.label: label} if metric.label else labels, value)


def _add_histogram(family: Family, metric: Metric, labels: dict[str, str], tally: Tally, max_model_len: int) -> None:
    *counts, total = tally.cells(metric)
    for bound, count in zip(metric.bounds, accumulate(counts), strict=False):
        if metric.bounds is not catalog.TOKEN_BOUNDS or bound <= max_model_len:
            family.add_sample(family.name + "_bucket", labels | {"le": str(float(bound))}, count)
    family.add_sample(family.name + "_bucket", labels | {"le": "+Inf"}, sum(counts))
    family.add_sample(family.name + "_count", labels, sum(counts))
    family.add_sample(family.name + "_sum", labels, total)
