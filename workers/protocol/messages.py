"""What a controller and its ranks say to each other.

A rank has two connections. On the step connection it obeys commands strictly in order and answers each.
The control connection has a thread of its own, so it answers even while a step is stuck.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.loading.hub import ModelSource
from lockstep.workers.protocol.connection import Endpoint
from lockstep.workers.protocol.sampling import Logprobs, SamplingParams
from lockstep.workers.protocol.wire import message

Device = Literal["cpu", "cuda"]
BackendName = Literal["reference", "cpu", "cuda"]
CollectiveName = Literal["shm", "gloo", "nccl"]

FailureKind = Literal["raised", "out_of_memory", "device", "digest", "collective", "aborted", "refused"]
"""Why a command failed. `refused` is the model's or the settings' fault, and no retry will help."""


@message
class WorkerConfig:
    """What all ranks of a group have in common."""

    model: ModelSource
    max_model_len: int
    weights: str | None = None
    """What `identify_weights` said at the start. A rank refuses a checkpoint that has changed since."""
    device: Device = "cpu"
    backend: BackendName = "cpu"
    dtype: str = "auto"
    load_format: str = "auto"
    quantization: str | None = None
    """`int8` or `int4`, to pack a 16-bit checkpoint as it loads."""
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    max_draft_tokens: int = 0
    """The most that one sequence has in a step."""
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
    deterministic: bool = False
    collective_timeout_s: float = 120.0
    """A backstop. The controller notices a stuck group sooner, and aborts it."""
    runner_cls: str = "lockstep.workers.rank.runner:Runner"

    @property
    def identity(self) -> str:
        """A request resumes only on a group with the same."""
        return f"{self.weights} {self.quantization}" if self.quantization else str(self.weights)


@message
class Placement:
    """Where one rank stands."""

    rank: int = 0
    world_size: int = 1
    device_index: int = 0
    ranks_on_host: int = 1
    """How many ranks share this host's cores and memory."""
    threads: int | None = None
    """None takes an even share of the cores."""


@message
class Invitation:
    """All that a new process is given."""

    controller: Endpoint
    ticket: str
    """Tells the controller which launch this process is."""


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
    """Drop any shard and load this one. Answered by any number of `Progress`, then `Loaded` or `KernelsFailed`."""

    config: WorkerConfig
    placement: Placement


@message
class Progress:
    stage: str
    fraction: float


@message
class Loaded:
    device: str
    threads: int
    weight_bytes: int
    kv_blocks_room: int
    windows: list[int | None] | None = None
    """Of each cache group; see `workers.protocol.cache_layout`."""
    rope_switch: int | None = None
    """See `workers.specs.rope.rope_switch`."""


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
    """Open the place where the ranks of an epoch will meet. Sent to rank 0, and answered by `Hosting`."""

    epoch: int
    collective: CollectiveName
    own_host: str
    """The only address to listen on."""


@message
class Hosting:
    address: str


@message
class Join:
    """Enter an epoch with empty tables and a KV cache of `num_blocks`. Answered by `Done`."""

    epoch: int
    collective: CollectiveName
    address: str
    num_blocks: int
    own_host: str
    """The only address to listen on."""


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
class Admission:
    """Gives a slot to a sequence, and empties the slot's block tables."""

    slot: int
    tokens: NDArray[np.int32]
    """All that are known. Each rank appends its own samples, so a later plan can use one not yet reported."""
    prompt_len: int
    sampling: SamplingParams
    score_from: int | None


@message
class StepPlan:
    """One step, the same for every rank. Answered by `StepResult` or `Failed`.

    Sequence i computes positions `starts[i]` to `starts[i] + counts[i] - 1` of the tokens in `slots[i]`.
    """

    epoch: int
    step: int
    admissions: list[Admission]
    table_edits: NDArray[np.int32]
    """[edits, 4]: cache group, slot, index in the slot's table, block. Applied after the admissions."""
    digest: int
    """Of the tables of `slots`, after the edits."""
    slots: NDArray[np.int32]
    starts: NDArray[np.int32]
    counts: NDArray[np.int32]
    samples: NDArray[np.bool_]
    """Whether each sequence samples the token after its last position."""
    guesses: dict[int, list[int]] | None = None
    """By index: the sequence's last tokens in this step, which are not known. It samples at each, until one differs."""
    masked: list[int] | None = None
    """The indexes of the sequences that follow a grammar. If there are any, `StepMasks` is the next command."""


@message
class StepMasks:
    epoch: int
    step: int
    masks: dict[int, bytes]
    """By index in the plan: one row of `workers.batch.Masks`. The sample of a sequence that has none is not used."""


@message
class StepResult:
    epoch: int
    step: int
    digest: int
    tokens: list[list[int]]
    """For each sequence of the plan: the prompt tokens that were scored, then the samples, if any."""
    logprobs: dict[int, list[Logprobs]]
    """By index in the plan, for the sequences that asked. Only rank 0 sends them."""
    non_finite: list[int]
    """The indexes of the sequences whose logits were not finite. Their tokens mean nothing."""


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
class Abort:
    """Control. Stop any work or wait in this epoch or an earlier one."""

    epoch: int
