"""What a controller and its ranks say to each other.

A rank has two connections. On the step connection it obeys commands strictly in order and answers each.
The control connection has a thread of its own, so it answers even while a step is stuck.
"""

from typing import Literal

from lockstep.workers.logs import LogFormat, LogLevel
from lockstep.workers.protocol.cache_kinds import CacheKind, RecurrentState
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.connection import Endpoint
from lockstep.workers.protocol.wire import message

CollectiveName = Literal["shm", "gloo", "nccl"]

FailureKind = Literal["raised", "out_of_memory", "device", "digest", "collective", "aborted", "refused"]
"""Why a command failed. `refused` is the model's or the settings' fault, and no retry will help."""


@message
class Placement:
    """Where one rank stands."""

    rank: int = 0
    world_size: int = 1
    """The ranks of its stage, which all-reduce together. `rank` is its place among them."""
    device_index: int = 0
    ranks_on_host: int = 1
    """How many ranks share this host's cores and memory."""
    threads: int | None = None
    """None takes an even share of the cores."""
    stage: int = 0

    @property
    def shard(self) -> tuple[int, int, int]:
        """All that decides which weights it holds."""
        return self.stage, self.rank, self.world_size


@message
class Invitation:
    """All that a new process is given."""

    controller: Endpoint
    ticket: str
    """Tells the controller which launch this process is."""
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"


@message
class Hello:
    """A rank's first message on each of its connections."""

    ticket: str
    connection: Literal["steps", "control"]
    pid: int
    started_at: float
    """Tells this process from a later one with the same pid."""
    node_id: str
    node_address: str
    device_index: int | None
    """The GPU that the launcher gave it, if any."""


@message
class Warm:
    """Get ready to load quickly, without taking a device. Answered by `Done`."""

    config: WorkerConfig


@message
class Load:
    """Drop any shard and load this one. Answered by any number of `LoadProgress`, then `Loaded` or `KernelsFailed`."""

    config: WorkerConfig
    placement: Placement
    lineage: str = ""
    """Memory is inherited only from a rank that loaded the same shard, with the same config and lineage."""
    inherit: bool = False
    """Whether to use what such a rank has left. Otherwise that is freed."""


@message
class LoadProgress:
    stage: str
    fraction: float


@message
class Loaded:
    device: str
    threads: int
    weight_bytes: int
    kv_blocks_room: int
    cache_kinds: list[CacheKind]
    """Of each cache group; see `workers.protocol.cache_layout`."""
    rope_switch: int | None = None
    """See `ModelSpec.rope_switch`."""
    notes: list[str] | None = None
    """For the log: which of its paths the back end takes."""
    states: RecurrentState | None = None
    inherited: bool = False


@message
class KernelFailure:
    operation: str
    reason: str


@message
class KernelsFailed:
    """The back end failed its check on this rank's device, so no shard was loaded."""

    failures: list[KernelFailure]


@message
class Host:
    """Open the place where the ranks of a stage will meet. Sent to its first, and answered by `Hosting`."""

    epoch: int
    collective: CollectiveName
    own_host: str
    """The only address to listen on."""


@message
class HostLink:
    """Open the place where the previous stage's rank will meet this one. Answered by `Hosting`."""

    own_host: str


@message
class Hosting:
    address: str


@message
class Join:
    """Enter an epoch with empty tables and a KV cache of `num_blocks`. Answered by `Joined`."""

    epoch: int
    collective: CollectiveName
    address: str
    num_blocks: int
    own_host: str
    """The only address to listen on."""
    stamp: str = ""
    """Tells this epoch from every other, of any controller."""
    is_awaited: bool = False
    """Whether streams are paused, so that whatever only speeds later steps should be done between those."""
    on_one_node: bool = True
    """Whether its stage is."""
    previous_link: str | None = None
    next_link: str | None = None
    """Where it meets the rank in its place in the stage before, and in the stage after."""


@message
class Joined:
    last_stamp: str | None
    """Of the epoch whose writes the cache holds, if it holds all of them and no later ones."""


@message
class Leave:
    """Drop the collective and keep the weights. Answered by `Left`, after which nothing older is sent."""

    epoch: int


@message
class Left:
    epoch: int


@message
class Done:
    pass


@message
class Failed:
    """After a failed step the rank ignores plans until it has joined a new epoch."""

    kind: FailureKind
    reason: str


@message
class Ping:
    """Control. Answered by `Pong`. A rank that gets none for long has lost its controller, and exits."""

    with_stacks: bool = False


@message
class Pong:
    progress: int
    """Grows whenever the rank finishes an operation, and not while it waits."""
    step: int
    stacks: str | None = None


@message
class Dismiss:
    """Control. The group is stopping: free the kept memory, and exit."""


@message
class Abort:
    """Control. Stop any work or wait in this epoch or an earlier one."""

    epoch: int
