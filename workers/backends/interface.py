"""What a back end provides to the runner that drives it. To the model it provides `workers.ops.interface.Ops`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.batch import Batch, LogitRows, Masks
from lockstep.workers.collectives.interface import Collective
from lockstep.workers.decoder.decoder import Decoder
from lockstep.workers.decoder.encoder import model_class
from lockstep.workers.layers.adapted_parts import AdaptedParts
from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.opening import LazyWeights, open_weights
from lockstep.workers.memory.interface import Memory
from lockstep.workers.ops.interface import Ops
from lockstep.workers.ops.lora import LoraPair, MatrixName
from lockstep.workers.planning.footprint import block_bytes
from lockstep.workers.planning.room import host_room_bytes
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import LoadProgress, Placement
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.resources import available_memory_bytes, usable_cores
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import plan_shards
from lockstep.workers.watch import Watch
from lockstep.workers.weights import Array, WeightSource

if TYPE_CHECKING:
    from lockstep.workers.vision.encoder import ImageEncoder


@dataclass(frozen=True)
class RankContext:
    """All that a back end is built from."""

    config: WorkerConfig
    placement: Placement
    spec: ModelSpec
    watch: Watch
    memory: Memory = field(default_factory=Memory)

    @cached_property
    def shard(self) -> Shard:
        return plan_shards(self.spec, self.placement.world_size)[self.placement.rank]

    @cached_property
    def threads(self) -> int:
        return self.placement.threads or max(1, usable_cores() // self.placement.ranks_on_host)

    @property
    def group_size(self) -> int:
        """The ranks of all stages."""
        return self.placement.world_size * self.config.stages

    @property
    def table_width(self) -> int:
        return blocks_for(self.config.max_model_len, self.config.block_size)

    @property
    def rope_switch(self) -> int | None:
        return self.spec.rope_switch(self.config.max_model_len)

    def open_weights(self, spec: ModelSpec, report: Callable[[LoadProgress], None]) -> tuple[WeightSource, ModelSpec]:
        """Return this rank's weights of `spec`, and the model to build from them: see `ShardReader.spec`."""
        weights = LazyWeights(partial(open_weights, self.config, spec, self.shard, self.threads, report))
        return weights, self.memory.keep(lambda: weights.spec)

    def load_decoder(self, weights: WeightSource, ops: Ops) -> Decoder:
        config = self.config
        adapted = partial(AdaptedParts, max_loras=config.max_loras, max_lora_rank=config.max_lora_rank)
        make_parts = adapted if config.enable_lora else Parts
        return model_class(self.spec)(self.spec, self.shard, config.max_model_len, weights, ops, None, make_parts)

    def load_images(self, weights: WeightSource, ops: Ops, first_rotation_rows: Any) -> "ImageEncoder | None":
        """Load the vision tower, if there is one. This comes before `load_decoder`."""
        if self.spec.vision is None:
            return None
        from lockstep.workers.vision.encoder import ImageEncoder  # It imports torch.

        given = (weights, ops, self.watch, first_rotation_rows, self.threads)
        return ImageEncoder(self.spec, self.shard, self.config, *given)

    def blocks_in(self, free_bytes: int) -> int:
        """Count the KV blocks that fit in `free_bytes`, or in the size that the operator set."""
        free_bytes -= self._image_bytes if self.config.device == "cuda" else 0
        room_bytes = max(0, self.config.kv_cache_memory_bytes or free_bytes)
        return room_bytes // block_bytes(self.spec, self.shard, self.config)

    def host_cache_bytes(self) -> int:
        """Return this rank's share of the host memory that may go to KV caches."""
        ranks = self.placement.ranks_on_host
        return host_room_bytes(available_memory_bytes() - ranks * self._image_bytes, ranks)

    @property
    def _image_bytes(self) -> int:
        """No rehearsal encodes an image."""
        vision = self.spec.vision if self.spec.holds_tower else None
        return vision.working_bytes(self.config.max_model_len) if vision else 0


class PendingSamples(Protocol):
    """`Samples`, or pooled rows, that the device may still be working on."""

    def done(self) -> bool: ...

    def wait(self) -> Array: ...


@dataclass(frozen=True)
class ReadySamples:
    samples: Array

    def done(self) -> bool:
        return True

    def wait(self) -> Array:
        return self.samples


class Backend(Protocol):
    """A loaded shard, with the state that steps change: each slot's tokens and tables, and the KV cache."""

    device: str
    weight_bytes: int
    model: Decoder
    tokens: Any
    """[slots, positions]. Like all of a back end's arrays, it is NumPy's or torch's."""

    def __init__(self, context: RankContext, weights: WeightSource) -> None: ...

    @classmethod
    def warm(cls, context: RankContext) -> None:
        """Do what a spare process can do ahead of loading, without taking a device."""

    def describe_paths(self) -> list[str]:
        """Say, for the start-up log, what it has chosen for this device."""

    def kv_blocks_room(self) -> int:
        """Count the blocks that fit beside the weights and the largest step. Asked before any `join`."""

    def join(self, collective: Collective | None, num_blocks: int, *, is_awaited: bool = False) -> None:
        """Start an epoch. A lone rank has no collective. See `Join.is_awaited`."""

    def leave(self) -> None:
        """Let go of all that refers to the collective."""

    def close(self) -> None:
        """Give back threads and device memory, ahead of loading another shard."""

    def running(self) -> AbstractContextManager[None]:
        """Work on its arrays belongs in here, which puts that in order with its steps."""

    def upload(self, indexes: NDArray[np.int64]) -> Any:
        """Return what indexes its arrays without a wait for the device."""

    def hidden(self) -> Any:
        """Return the last forward pass's result, [at least its tokens, hidden size].

        A stage that samples has it only with `keeps_hidden`.
        """

    def admit(self, admission: Admission) -> None: ...

    def write_tokens(self, slot: int, position: int, tokens: NDArray[np.int32]) -> None:
        """Put draft tokens after a slot's known tokens. A row that samples then overwrites the one that it checks."""

    def put_tokens(self, tokens: NDArray[np.int32]) -> None:
        """Write `StepPlan.new_tokens` to their slots."""

    def write_adapter(self, slot: int, pairs: Iterable[tuple[MatrixName, LoraPair]]) -> None:
        """Fill an adapter's slot, in every matrix. Steps that have been launched keep what it held."""

    def chores(self) -> Iterable[None]:
        """Do what would speed later steps, while there is none. It may be left off at any yield."""

    def edit_tables(self, edits: NDArray[np.int32]) -> None: ...

    def digest_tables(self, slots: NDArray[np.int32], width: int) -> int:
        """Digest the very array that attention reads. See `workers.protocol.block_tables`."""

    def forward(self, batch: Batch) -> None: ...

    def sample(self, rows: LogitRows, masks: Masks | None = None) -> PendingSamples:
        """Sample or score `rows` of the last forward pass. There may be none."""

    def pool(self, counts: NDArray[np.int32]) -> PendingSamples:
        """Pool each sequence's `counts` rows of the last forward pass, into float32 [sequences, hidden size]."""
