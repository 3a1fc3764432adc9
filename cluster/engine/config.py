"""The engine's settings. A field takes the server's setting of the same name."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from lockstep.workers.protocol.cache_kinds import CacheKind, PagedKv, RecurrentState
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.parallel import ParallelLayout

COMPUTE_BOUND_DECODES = {"cpu": 32, "cuda": 256}
"""By device: with so many decodes, a step's time goes on arithmetic rather than on reading the weights."""


@dataclass(frozen=True)
class Speculation:
    tokens: int = 7
    """The most draft tokens that one sequence has in a step."""
    shortest_match: int = 3
    longest_match: int = 5
    max_sequences: int = 8
    """With more running, a step is bound by arithmetic and not by reading the weights, so drafts are not free."""
    method: Literal["ngram", "draft_model", "mtp"] = "ngram"
    draft_cost: float = 0.0
    """See `Drafter.cost`."""


@dataclass(frozen=True)
class BurstLimits:
    """See `lockstep.cluster.engine.bursts`."""

    longest_s: float
    """What a burst may add to a token's way out, and to a new request's wait."""
    tokens_a_step: int = 8
    """Steps that are planned past a stop token are wasted, so a reply earns each extra one by its length."""
    max_sequences: int = 4
    """With more, a step is long beside the controller's work, and a new request is likely to be kept waiting."""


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
    """The most prefill tokens in a step that has decodes. 0 leaves only the step's budget."""
    pace_prefills: bool = False
    """Whether measured step times may lower that. See `lockstep.cluster.engine.pacing`."""
    bursts: BurstLimits | None = None
    speculation: Speculation | None = None
    stream_period_s: float = 0.0
    """See `lockstep.cluster.controller.outbox`."""
    enable_lora: bool = False
    max_loras: int = 1
    pools: bool = False
    """Whether the model pools, and so cannot generate."""

    @classmethod
    def matching(cls, worker: WorkerConfig, **others: Any) -> "EngineConfig":
        """Take each field that the ranks have too, such as the sizes that their buffers were made for."""
        shared = {each.name: getattr(worker, each.name) for each in fields(cls) if hasattr(worker, each.name)}
        return cls(**shared, **others)


@dataclass(frozen=True)
class EpochConfig:
    """What the ranks of one epoch turned out to offer."""

    num_blocks: int
    cache_kinds: tuple[CacheKind, ...] = (PagedKv(),)
    """For each cache group."""
    rope_switch: int | None = None
    """A sequence that grows past this many tokens is computed again, with longrope's long factors."""
    layout: ParallelLayout = field(default_factory=ParallelLayout)
    states: RecurrentState | None = None
    cache_kept: bool = False
    """Whether every rank holds the very cache that the last epoch's rank in its place held."""
    compute_bound_decodes: int = COMPUTE_BOUND_DECODES["cuda"]
