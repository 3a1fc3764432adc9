"""The model that a group serves, and the settings that its ranks share."""

from typing import Literal

from lockstep.workers.protocol.wire import message

Device = Literal["cpu", "cuda"]
BackendName = Literal["reference", "cpu", "cuda"]


@message
class ModelSource:
    """A model that every node resolves to the same weights."""

    name: str
    """An absolute folder, or a hub name."""
    commit: str | None = None
    """The hub commit; None for a folder."""
    download_dir: str | None = None
    description_files: list[str] | None = None
    """Those that the commit has, so that a node can tell a whole cache from a part of one without the hub."""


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
