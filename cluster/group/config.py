"""A worker group's settings. A field takes the server's setting of the same name."""

from dataclasses import dataclass
from typing import Literal

from lockstep.workers.logs import LogFormat, LogLevel
from lockstep.workers.protocol.config import ModelSource, WorkerConfig


@dataclass(frozen=True)
class GroupConfig:
    worker: WorkerConfig
    size: int = 1
    """The ranks of all its stages together."""
    min_size: int | None = None
    """The fewest ranks to re-shard over when there is no room for `size`. None never re-shards."""
    spares: int | None = 0
    """None keeps one on each node that has ranks."""
    collective: Literal["auto", "gloo"] = "auto"
    num_blocks_override: int | None = None
    threads_per_rank: int | None = None
    groups_per_host: int = 1
    """How many groups are known to share each host's cores and memory."""
    step_timeout_s: float = 30.0
    placement_timeout_s: float = 300.0
    load_timeout_s: float = 3600.0
    reshard_delay_s: float = 20.0
    """How long a rank must be missing, or be back, before the group is re-sharded."""
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"
    tokenizer: ModelSource | None = None
    """For grammars. It is loaded beside the ranks; without it, the model's own is loaded for the first grammar."""

    @property
    def tensor_size(self) -> int:
        """The ranks of one stage, at full strength."""
        return self.size // self.worker.stages
