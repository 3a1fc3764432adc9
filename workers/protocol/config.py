"""The model that a group serves, and the settings that its ranks share."""

import hashlib
from dataclasses import replace
from typing import Any, Literal

from lockstep.workers.protocol.pooling import Pooling
from lockstep.workers.protocol.tuning import ANY, FAST_PATHS, Tuning, overrides_for
from lockstep.workers.protocol.wire import message

Device = Literal["cpu", "cuda"]
BackendName = Literal["reference", "cpu", "cuda"]

GRAPH_REPLAY, KEPT_MEMORY = "graph replay", "kept memory"

_IN_BOTH = frozenset(
    {"activate", "add", "add_norm", "attend", "embed", "linear", "mix_experts", "sample", "scale", "soft_cap"}
    | {"attend_latent", "gate", "linear_by_head", "linear_to_float32", "mean_squares", "norm_spans", "recur", "rotate"}
    | {"zeros_like"}
)
_KERNELS = {"reference": frozenset[str](), "cpu": _IN_BOTH | {"add_lora", "all_reduce"}, "cuda": _IN_BOTH | FAST_PATHS}
"""Listed here, as the controller and the planner import no back end."""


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
    overrides: str | None = None
    """A JSON object of what `--hf-overrides` changes in `config.json`."""
    pooling: Pooling | None = None
    """None if it generates."""
    vision: bool = False
    """Whether its vision tower is loaded, if it has one."""
    image_tokens: int | None = None
    """The most that one image is given, if that is fewer than its tower could take."""
    expert_parallel: bool = False
    """Whether each rank holds some experts whole, rather than a slice of every one."""

    @property
    def overrides_suffix(self) -> str:
        """Tells apart the models that one checkpoint is read as, in an identity or a cache's name."""
        return f"-{hashlib.sha256(self.overrides.encode()).hexdigest()[:16]}" if self.overrides else ""


@message
class Drafter:
    """What makes draft tokens on the ranks."""

    method: Literal["draft_model", "mtp"]
    model: ModelSource | None = None
    """None for the MTP head, which is in the model's own checkpoint."""
    weights: str | None = None
    """Of the draft model. See `WorkerConfig.weights`."""
    quantization: str | None = None
    """The mode to pack the draft model in, if not the model's."""
    cost: float = 0.0
    """About what each draft token adds to a step, as a share of a plain one."""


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
    """`int8`, `int4` or `fp8`, to pack a 16-bit checkpoint as it loads."""
    stage_layers: list[int] | None = None
    """How many layers each pipeline stage has, if there are several stages."""
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    max_draft_tokens: int = 0
    """The most that one sequence has in a step."""
    drafter: Drafter | None = None
    enable_lora: bool = False
    max_loras: int = 1
    """The slots for adapters: how many one step may use."""
    max_lora_rank: int = 16
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
    deterministic: bool = False
    keep_memory: bool = True
    collective_timeout_s: float = 120.0
    """A backstop. The controller notices a stuck group sooner, and aborts it."""
    failed_operations: list[str] | None = None
    """Those whose kernels failed their check on some rank. Every rank then runs their definitions."""
    tuning: Tuning | None = None
    """Every rank gets the same, so a replacement chooses as its peers did."""
    runner_cls: str = "lockstep.workers.rank.runner:Runner"

    def avoiding(self, failed: str) -> "WorkerConfig":
        """Return the fastest settings that do without what has failed its check."""
        if failed == GRAPH_REPLAY and not self.enforce_eager:
            return replace(self, enforce_eager=True)
        if failed == KEPT_MEMORY:
            return replace(self, keep_memory=False)
        if failed in self.kernels:
            return replace(self, failed_operations=[*(self.failed_operations or []), failed])
        return replace(self, backend="reference")

    def choosing(self, **choices: Any) -> "WorkerConfig":
        """Return settings with these `Choices` on any card."""
        return replace(self, tuning=(self.tuning or {}) | {ANY: overrides_for(self.tuning, ANY) | choices})

    @property
    def kernels(self) -> frozenset[str]:
        """The operations that the back end runs with kernels of its own, and the fast paths that it may take."""
        return _KERNELS[self.backend].difference(self.failed_operations or [])

    @property
    def stages(self) -> int:
        return len(self.stage_layers) if self.stage_layers else 1

    @property
    def keeps_hidden(self) -> bool:
        """Whether `Backend.hidden` is read."""
        return self.drafter is not None and self.drafter.method == "mtp"

    @property
    def keeps_memory(self) -> bool:
        """On a GPU it must have passed the start-up check, which the reference back end does not run."""
        return self.keep_memory and (self.device == "cpu" or self.backend == "cuda")

    @property
    def pools(self) -> bool:
        return self.model.pooling is not None

    @property
    def identity(self) -> str:
        """A request resumes only on a group with the same."""
        weights = f"{self.weights}{self.model.overrides_suffix}"
        if pooling := self.model.pooling:
            weights += f" {pooling.task} {pooling.method}"
        if self.model.vision:
            weights += " vision"
        if self.enable_lora:  # A group without slots would answer an adapter's request with the base.
            weights += f" lora {self.max_lora_rank}"
        return f"{weights} {self.quantization}" if self.quantization else weights
