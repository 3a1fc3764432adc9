"""The controller's table of requests: all that it knows of each besides what the engine does."""

from dataclasses import dataclass, field

from lockstep.cluster.metrics.group_meter import SequenceTimes
from lockstep.cluster.protocol.channel import Channel
from lockstep.cluster.protocol.request import Output


@dataclass(slots=True)
class RequestRecord(SequenceTimes):
    owner: Channel | None = None
    """The ingress that gets its outputs; None if it was submitted from this process."""
    held: list[Output] = field(default_factory=list)
    """Outputs that wait in the outbox."""
    has_output: bool = False


RequestTable = dict[str, RequestRecord]
"""A request is here from its submission until its last output is sent, or it is cancelled."""
