"""The CUDA back end, as the runner drives it. A step is only queued here; its samples tell when it is done."""

import gc
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.workers.backends.cuda.choices import fast_paths_of
from lockstep.workers.backends.cuda.device import open_device
from lockstep.workers.backends.cuda.forward import ForwardPasses
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits, LogitSlice
from lockstep.workers.backends.cuda.landings import SamplesInFlight
from lockstep.workers.backends.cuda.memory import AbsentPeers, costliest_admission, largest_steps
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.pooler import Pooler
from lockstep.workers.backends.cuda.precompile import precompiling
from lockstep.workers.backends.cuda.sampler import Sampler
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.torch_ops import Peers
from lockstep.workers.batch import Batch, LogitRows, Masks
from lockstep.workers.collectives.distributed import DistributedCollective
from lockstep.workers.collectives.interface import Collective
from lockstep.workers.errors import ModelError
from lockstep.workers.ops.lora import LoraPair, MatrixName
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.protocol.tuning import ANY, overrides_for
from lockstep.workers.weights import WeightSource


class CudaBackend:
    def __init__(self, context: RankContext, weights: WeightSource) -> None:
        if (size := max((each.head_size for each in context.spec.attention), default=0)) > 512:
            raise ModelError(f"the head size is {size}, and the kernels take up to 512: use --backend reference")
        self._context, config = context, context.config
        self._device = device = open_device(context)
        with device.running():
            self._uploader = uploader = Uploader(device)
            self.slots = DeviceSlots(context, device.name, uploader)
            self.tokens = self.slots.tokens
            self.ops = CudaOps(context, self.slots, device)
            self._images = context.load_images(weights, self.ops, self.slots.first_rotation_rows)
            with precompiling(context, device, self.ops, self.slots):
                self.model = context.load_decoder(weights, self.ops)
            self._passes = ForwardPasses(config, device, uploader, self.slots, self.ops, self.model.forward)
            self._sampler = Sampler(config, device, uploader, self.slots)
            self._pooler = Pooler(context, device, uploader, self.slots)
        self._pools = context.spec.pooling is not None and context.spec.is_last_stage
        self._hidden: torch.Tensor | None = None
        self.device = str(device.name)
        self.weight_bytes = self.ops.weight_bytes

    @classmethod
    def warm(cls, context: RankContext) -> None:
        """Importing torch and Triton, which has happened by now, is all that can be done without a device."""

    def running(self) -> AbstractContextManager[None]:
        return self._device.running()

    def describe_paths(self) -> list[str]:
        chip, tuning = self._device.chip, self._context.config.tuning or {}
        paths = ", ".join(fast_paths_of(self.ops.choices)) or "none"
        table = "it is not tuned for this model: see `lockstep tune`"
        if tuning.keys() & {chip.name, ANY}:
            table = f"the tuning table sets {len(overrides_for(tuning, chip.name))} choices"
        return [f"fast paths on {chip.name}: {paths}; {table}"]

    def kv_blocks_room(self) -> int:
        with self._device.running():
            room_bytes = self._device.cache_room_bytes(self.rehearse)
        self.leave()
        return self._context.blocks_in(room_bytes)

    def rehearse(self) -> None:
        """Capture the graphs and run the largest steps, all on the null block."""
        self._start(AbsentPeers(self._context) if self._context.placement.world_size > 1 else None, 1)
        self.admit(costliest_admission(self._context.spec.vocab_size))
        for batch, rows in largest_steps(self._context.config):
            self.digest_tables(batch.slots, 1)
            self.forward(batch)
            sampled = rows if self._context.spec.is_last_stage else rows[:0]
            (self.pool(batch.counts) if self._pools else self.sample(sampled)).wait()

    def join(self, collective: Collective | AbsentPeers | None, num_blocks: int, *, is_awaited: bool = False) -> None:
        assert collective is None or isinstance(collective, DistributedCollective | AbsentPeers)
        self._start(collective, num_blocks, is_awaited)

    def leave(self) -> None:
        peers, self.ops.peers, self._hidden = self.ops.peers, None, None
        # A replay that waits for a dead peer must be stopped before its graph can go, and NCCL finishes
        # stopping only once the graphs have gone. So the abort starts here, and `close` sees it end.
        if isinstance(peers, DistributedCollective):
            peers.interrupt()
        with self._device.running():
            self._passes.drop_graphs()

    def close(self) -> None:
        self.leave()
        del self._passes, self._sampler, self._pooler, self._images, self.model, self.ops, self.slots, self.tokens
        gc.collect()
        with self._device.running():
            torch.cuda.empty_cache()

    def admit(self, admission: Admission) -> None:
        with self._device.running():
            self.slots.admit(admission)

    def write_tokens(self, slot: int, position: int, tokens: NDArray[np.int32]) -> None:
        with self._device.running():
            self.slots.write_tokens(slot, position, tokens)

    def put_tokens(self, tokens: NDArray[np.int32]) -> None:
        with self._device.running():
            self.slots.put_tokens(tokens)

    def write_adapter(self, slot: int, pairs: Iterable[tuple[MatrixName, LoraPair]]) -> None:
        with self._device.running():
            self._device.drain()  # Or the copies would wait in CUDA, unwatched.
            self.ops.write_adapter(slot, pairs)

    def chores(self) -> Iterable[None]:
        return ()

    def edit_tables(self, edits: NDArray[np.int32]) -> None:
        with self._device.running():
            self.slots.edit_tables(edits)

    def digest_tables(self, slots: NDArray[np.int32], width: int) -> int:
        """Return a digest that the device will check. If it finds another, waiting for the samples raises."""
        return self.slots.claim_digest(slots, width)

    def forward(self, batch: Batch) -> None:
        self._context.watch.advance()
        self._hidden = None
        images = self._images.step(batch, self.ops.all_reduce) if self._images and batch.images else nullcontext()
        with self._device.running(), images:
            self._hidden = self._passes.run(batch)

    def upload(self, indexes: NDArray[np.int64]) -> torch.Tensor:
        return self._uploader.upload(indexes, torch.int64)

    def hidden(self) -> torch.Tensor | None:
        return self._hidden

    def sample(self, rows: LogitRows, masks: Masks | None = None) -> SamplesInFlight:
        assert self._hidden is not None
        with self._device.running():
            return self._sampler.sample(self._hidden, rows, masks, self._logits)

    def pool(self, counts: NDArray[np.int32]) -> SamplesInFlight:
        assert self._hidden is not None
        with self._device.running():
            return self._pooler.pool(self._hidden, counts)

    def _logits(self, hidden: torch.Tensor) -> Logits:
        widths = self.model.vocab_widths
        own = LogitSlice(self.model.own_logits(hidden), sum(widths[: self._context.shard.rank]))
        return Logits([own], widths, self.ops.gather_columns)

    def _start(self, peers: Peers | None, num_blocks: int, is_awaited: bool = False) -> None:
        with self._device.running():
            self._device.drain()
            self._passes.drop_graphs()
            self.ops.allocate_caches(num_blocks)
            self.ops.peers = peers
            self.slots.clear_tables()
            (self._pooler if self._pools else self._sampler).restock()
            self._passes.capture(between_steps=is_awaited)
