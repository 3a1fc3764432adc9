"""The engine's settings."""

from dataclasses import dataclass
from typing import Any

from lockstep.workers.protocol.config import WorkerConfig


@dataclass(frozen=True)
class Speculation:
    tokens: int = 7
    """The most that one sequence guesses in a step."""
    shortest_match: int = 3
    longest_match: int = 5
    max_sequences: int = 8
    """With more running, a step is bound by arithmetic and not by reading the weights, so guesses are not free."""


@dataclass(frozen=True)
class EngineConfig:
    max_model_len: int
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    enable_prefix_caching: bool = True
    max_waiting_seqs: int = 8192
    recovery_timeout_s: float = 300.0
    """How long requests wait for a group to come back before it counts as unhealthy."""
    prompt_tokens_beside_streams: int = 0
    """The most prompt tokens in a step that running streams wait for. 0 leaves only the step's budget."""
    speculation: Speculation | None = None
    stream_period_s: float = 0.0
    """See `cluster.controller.outbox`."""

    @classmethod
    def matching(cls, worker: WorkerConfig, **others: Any) -> "EngineConfig":
        """Take the sizes that the ranks' buffers were made for."""
        sizes = (worker.max_model_len, worker.block_size, worker.max_num_seqs, worker.max_num_batched_tokens)
        return cls(*sizes, **others)
