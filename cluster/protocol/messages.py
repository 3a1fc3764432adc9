"""What an ingress and a controller say to each other, over one channel for all of their requests."""

from typing import Literal

from lockstep.cluster.protocol.faults import Incident, State
from lockstep.cluster.protocol.request import Output, Request
from lockstep.workers.protocol.config import BackendName
from lockstep.workers.protocol.connection import Endpoint
from lockstep.workers.protocol.messages import KernelFailure
from lockstep.workers.protocol.wire import message


@message
class GroupRecord:
    """How to find one controller, and how to end it if it freezes."""

    id: str
    endpoint: Endpoint
    weights: str
    """A request moves only between groups with the same weights."""
    actor_name: str
    node_id: str
    pid: int
    started_at: float


@message
class Submit:
    """From the ingress: the sequences of one client request."""

    requests: list[Request]
    prefix_keys: list[int] | None = None
    """Of the first prompt, if the ingress had a choice of groups. See `cluster.router.placement`."""
    is_traced: bool = False


@message
class Scheduled:
    """From the controller: these traced sequences have begun a prefill, for the first time or again."""

    request_ids: list[str]


@message
class PrefixSeen:
    """From the controller: the `prefix_keys` that another ingress submitted."""

    prefix_keys: list[int]


@message
class Cancel:
    request_ids: list[str]


@message
class Heartbeat:
    """From the ingress. When they stop, the controller aborts that ingress's requests."""


@message
class Outputs:
    """From the controller: all that one step gave this ingress's requests."""

    outputs: list[Output]


@message
class RankStatus:
    rank: int
    pid: int
    node: str
    device: str | None
    """None until the rank has loaded."""
    table_digest: str
    threads: int | None
    weight_bytes: int | None
    weights_kept: bool = False
    """Whether its process mapped the weights that an earlier one had loaded."""
    stage: int = 0
    """Its pipeline stage."""


@message
class GroupStatus:
    """The controller's heartbeat, and one entry of `/cluster`."""

    id: str
    state: State | Literal["draining", "stopping", "lost"]
    epoch: int
    recoveries: int
    controller_pid: int
    collective: str
    max_model_len: int
    kv_blocks_total: int
    kv_blocks_in_use: int
    running: int
    waiting: int
    steps: int
    preemptions: int
    spares: int
    ranks: list[RankStatus]
    incidents: list[Incident]
    backend: BackendName
    failed_kernels: list[KernelFailure]
    """What failed the start-up check. If anything did, `backend` is `reference`."""
    cache_epoch: int = 0
    """The latest epoch that began with an empty KV cache."""
