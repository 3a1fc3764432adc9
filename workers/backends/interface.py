"""What a back end provides: `Ops` to the model above it, and `Backend` to the runner that drives it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.batch import Batch, LogitRows, Masks, Samples
from lockstep.workers.collectives.interface import Collective
from lockstep.workers.loading.tensors import Weight, WeightSource
from lockstep.workers.planning.footprint import block_bytes
from lockstep.workers.planning.room import host_room_bytes
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.resources import available_memory_bytes, usable_cores
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.rope import rope_switch
from lockstep.workers.specs.sharding import Shard, plan_shards
from lockstep.workers.watch import Watch

Rows = TypeVar("Rows")
"""A back end's activations: one row for each token."""
Matrix = TypeVar("Matrix")
Norm = TypeVar("Norm")
Experts = TypeVar("Experts")
"""One matrix for each expert of a layer, all of one shape."""
Bias = TypeVar("Bias")
"""The bias of a layer's queries, keys and values."""


@dataclass(frozen=True)
class RankContext:
    """All that a back end is built from."""

    config: WorkerConfig
    placement: Placement
    spec: ModelSpec
    watch: Watch

    @cached_property
    def shards(self) -> list[Shard]:
        return plan_shards(self.spec, self.placement.world_size)

    @property
    def shard(self) -> Shard:
        return self.shards[self.placement.rank]

    @cached_property
    def threads(self) -> int:
        return self.placement.threads or max(1, usable_cores() // self.placement.ranks_on_host)

    @property
    def table_width(self) -> int:
        return blocks_for(self.config.max_model_len, self.config.block_size)

    @property
    def rope_switch(self) -> int | None:
        return rope_switch(self.spec, self.config.max_model_len)

    def blocks_in(self, free_bytes: int) -> int:
        """Count the KV blocks that fit in `free_bytes`, or in the size that the operator set."""
        room_bytes = max(0, self.config.kv_cache_memory_bytes or free_bytes)
        return room_bytes // block_bytes(self.spec, self.shard, self.config)

    def host_cache_bytes(self) -> int:
        """Return this rank's share of the host memory that may go to KV caches."""
        return host_room_bytes(available_memory_bytes(), self.placement.ranks_on_host)


class Ops(Protocol[Rows, Matrix, Norm, Experts, Bias]):
    """The fused operations. An operation may overwrite the rows that it is given."""

    def load_matrix(self, weight: Weight) -> Matrix: ...

    def load_norm(self, weight: Weight) -> Norm:
        """Hold a norm of any width, in float32: 16 bits would lose much of a weight that had an offset added."""

    def load_qkv_bias(self, bias: NDArray[np.float32], layer: int) -> Bias:
        """Hold the bias that `attend` adds to a layer's queries, keys and values. See `workers.specs.key_bias`."""

    def load_experts(self, weights: Iterable[Weight]) -> Experts:
        """Take each expert's matrix in turn. They have no biases, and are read only as they are asked for."""

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Rows:
        """Look up the batch's tokens, times `embedding_scale`, and positions. Another rank's count as zero."""

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def add_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """Return the norm of `x + residual`, and that sum."""

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def attend(
        self, qkv: Rows, layer: int, head_norms: tuple[Norm, Norm] | None = None, bias: Bias | None = None
    ) -> Rows:
        """Add `bias`, norm and rotate queries and keys, cache keys and values, and attend over the layer's window.

        Scores are multiplied by the spec's `score_scale`, then capped by its `score_cap`. `spec.cache.places` gives
        the layer's table and cache. Table entries before `PagedKv.first_block_needed` must not be followed.
        """

    def activate(self, x: Rows) -> Rows:
        """Apply the activation. If the MLP is gated, apply it to the first half and multiply by the second."""

    def mix_experts(self, x: Rows, scores: Rows, mlp_in: Experts, mlp_out: Experts) -> Rows:
        """Run each row through its `experts_per_token` highest-scoring experts, and add up their outputs.

        An expert's share is the softmax of the row's scores: of the chosen ones alone if the mixture is
        `renormalized`. The lower expert wins a tie. A row's sum must not depend on the other rows.
        """

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """Return `cap * tanh(x / cap)`."""

    def all_reduce(self, x: Rows) -> Rows: ...

    def gather_vocab(self, x: Rows) -> Rows:
        """Join each rank's columns of the vocabulary."""


class PendingSamples(Protocol):
    """Samples that the device may still be working on."""

    def done(self) -> bool: ...

    def wait(self) -> Samples: ...


@dataclass(frozen=True)
class ReadySamples:
    samples: Samples

    def done(self) -> bool:
        return True

    def wait(self) -> Samples:
        return self.samples


class Backend(Protocol):
    """A loaded shard, with the state that steps change: each slot's tokens and tables, and the KV cache."""

    device: str
    weight_bytes: int

    def __init__(self, context: RankContext, weights: WeightSource) -> None: ...

    @classmethod
    def warm(cls, context: RankContext) -> None:
        """Do what a spare process can do ahead of loading, without taking a device."""

    def kv_blocks_room(self) -> int:
        """Count the blocks that fit beside the weights and the largest step. Asked before any `join`."""

    def join(self, collective: Collective | None, num_blocks: int) -> None:
        """Start an epoch. A lone rank has no collective."""

    def leave(self) -> None:
        """Let go of all that refers to the collective."""

    def close(self) -> None:
        """Give back threads and device memory, ahead of loading another shard."""

    def admit(self, admission: Admission) -> None: ...

    def write_tokens(self, slot: int, position: int, tokens: NDArray[np.int32]) -> None:
        """Put draft tokens after a slot's known tokens. A row that samples then overwrites the one that it checks."""

    def chores(self) -> Iterable[None]:
        """Do what would speed later steps, while there is none. It may be left off at any yield."""

    def edit_tables(self, edits: NDArray[np.int32]) -> None: ...

    def digest_tables(self, slots: NDArray[np.int32], width: int) -> int:
        """Digest the very array that attention reads. See `workers.protocol.block_tables`."""

    def forward(self, batch: Batch) -> None: ...

    def sample(self, rows: LogitRows, masks: Masks | None = None) -> PendingSamples:
        """Sample or score `rows` of the last forward pass. There may be none."""
