"""A group's metrics at the moment of a scrape."""

from typing import NamedTuple

from lockstep.cluster.metrics.tally import Tally
from lockstep.workers.protocol.wire import message


@message
class AskMetrics:
    """From the ingress. The controller answers each with a `MetricsSnapshot`, in order."""


@message
class MetricsSnapshot:
    """What a controller has counted."""

    tally: Tally
    max_model_len: int
    """As configured, so that the buckets that depend on it never change."""
    cache_config: dict[str, str]


class GroupMetrics(NamedTuple):
    """A part that did not come in time is None. An older one could be behind what another ingress has shown."""

    id: str
    state: str
    snapshot: MetricsSnapshot | None = None
    of_ingresses: Tally | None = None
    """What all ingresses, past and present, have counted for the group."""
