"""Where the kernels run: a GPU, or Triton's interpreter. All else in this back end is the same for both."""

import gc
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
import triton
from torch import Tensor

from lockstep.workers.backends.cuda.graphs import CapturedPass, Forward
from lockstep.workers.backends.cuda.kernels.tiling import Chip
from lockstep.workers.backends.cuda.memory import kv_room_bytes
from lockstep.workers.backends.cuda.requirements import check_interpreter, check_machine
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.errors import CollectiveError, DeviceError, ModelError

_POLL_S = 1e-4
_STEP_BYTES: dict[torch.device, int] = {}
"""What the model's steps need beside its graphs. A drafter's captures free that, so they must take it again."""


class Marker(Protocol):
    """A point in the device's queue of work."""

    def query(self) -> bool:
        """Return whether all that was queued before it is done."""


class Device(ABC):
    """One queue of work, which the host fills and never waits for except through `wait`."""

    name: torch.device
    chip: Chip

    def __init__(self, context: RankContext) -> None:
        self._context = context

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Send torch's and Triton's work to this device's queue, and report its failure as `DeviceError`."""

    @abstractmethod
    def mark(self) -> Marker: ...

    @abstractmethod
    def pinned(self, size_bytes: int) -> Tensor:
        """Return host memory that the device can copy while the host goes on."""

    @abstractmethod
    def capture(self, forwards: list[Forward]) -> list[Forward]:
        """Return a replay of each. A replay's result lasts until any replay that has not been dropped is called."""

    @abstractmethod
    def drop_captures(self) -> None: ...

    @abstractmethod
    def cache_room_bytes(self, rehearse: Callable[[], None]) -> int:
        """Return what is left for the KV cache, given a call that takes as much memory as serving will."""

    def reached(self, marker: Marker, since: float) -> bool:
        """Look once, and raise if the epoch is over or the wait that began at `since` has lasted too long."""
        done = marker.query()
        # In this order: an aborted collective ends early, so work that is done may still be worthless.
        self._context.watch.check()
        timeout_s = self._context.config.collective_timeout_s
        if not done and time.monotonic() - since > timeout_s:
            if self._context.group_size > 1:
                raise CollectiveError(f"a step did not end within {timeout_s:g} s: a peer is gone or stuck")
            raise DeviceError(f"{self.name} did not finish its work within {timeout_s:g} s")
        return done

    def wait(self, marker: Marker) -> None:
        """Poll, because CUDA's own waits cannot be interrupted, and one on a dead peer never ends."""
        since = time.monotonic()
        while not self.reached(marker, since):
            time.sleep(_POLL_S)
        self._context.watch.advance()

    def drain(self) -> None:
        self.wait(self.mark())

    def call_on_host(self, call: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
        """Make a call that fills `out` and may read the device's values. A graph is cut in two around it."""
        self._call_when_idle(call, out, *arguments)
        return out

    def _call_when_idle(self, call: Callable[..., None], *arguments: Any) -> None:
        self.drain()  # Or it would wait in CUDA, unwatched.
        call(*arguments)


class Gpu(Device):
    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        check_machine(context.placement.device_index)
        self.name = torch.device("cuda", context.placement.device_index)
        torch.cuda.set_device(self.name)
        self.chip = describe_chip(self.name)
        # Graphs cannot be captured on the default stream. Serving shares theirs, and so cuBLAS's workspace.
        self._stream = _stream_on(self.name)
        self._passes: list[CapturedPass] = []
        self._capturing: CapturedPass | None = None
        self._pool: Any = None
        self._wanted_bytes = 0
        self._working_bytes = 0
        """What the graphs and the largest step took in the rehearsal."""
        torch.cuda.empty_cache()
        self._free_at_start, _ = torch.cuda.mem_get_info(self.name)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            torch.cuda.set_device(self.name)
            with torch.cuda.stream(self._stream):
                yield
        except (RuntimeError, CollectiveError) as error:
            # Torch, Triton, cuBLAS and NCCL each report a broken context in their own way, so ask it.
            try:
                self._stream.query()
            except RuntimeError as fault:
                raise DeviceError(f"{self.name} failed: {str(fault).splitlines()[0]}") from error
            raise

    def mark(self) -> Marker:
        event: Marker = self._stream.record_event()
        return event

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def capture(self, forwards: list[Forward]) -> list[Forward]:
        gc.collect()  # Freeing pinned memory records an event, which must not happen within a capture.
        torch.cuda.empty_cache()
        if not self._passes:
            self._wanted_bytes = torch.cuda.memory_reserved(self.name) + self._working_bytes
        # A first run compiles kernels and connects NCCL for these sizes, which a capture may not do.
        for forward in forwards:
            forward()
            self.drain()
        torch.cuda.empty_cache()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        replays = [self._capture(forward, self._pool) for forward in forwards]
        for replay in replays:  # The first launch of a graph uploads it, which takes time and memory.
            replay()
            self.drain()
        # Torch keeps this piece and cuts each step's tensors from it. Otherwise every step larger than the
        # last would add pieces, until none of the card was left for cuBLAS or for NCCL's next group.
        if self._working_bytes:
            _STEP_BYTES[self.name] = self._wanted_bytes - torch.cuda.memory_reserved(self.name)
        if (step_bytes := _STEP_BYTES.get(self.name, 0)) > 0:
            torch.empty(step_bytes, dtype=torch.uint8, device=self.name)
        return replays

    def drop_captures(self) -> None:
        self._pool = None
        if self._working_bytes:
            _STEP_BYTES.pop(self.name, None)
        while self._passes:
            self._passes.pop().drop()

    def call_on_host(self, call: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
        if self._capturing is None:
            return super().call_on_host(call, out, *arguments)
        return self._capturing.cut(partial(self._call_when_idle, call), out, *arguments)

    def _capture(self, forward: Forward, pool: Any) -> Forward:
        self._capturing = captured = CapturedPass(pool)
        self._passes.append(captured)
        try:
            captured.capture(forward)
        finally:
            self._capturing = None
        return captured.replay

    def cache_room_bytes(self, rehearse: Callable[[], None]) -> int:
        room_bytes, self._working_bytes = self._context.memory.keep(partial(self._measure, rehearse))
        return room_bytes

    def _measure(self, rehearse: Callable[[], None]) -> tuple[int, int]:
        torch.cuda.empty_cache()
        loaded_bytes = torch.cuda.memory_reserved(self.name)
        rehearse()
        # Torch's allocator gives nothing back unasked, so it still holds all that the rehearsal took.
        self._working_bytes = torch.cuda.memory_reserved(self.name) - loaded_bytes
        free, total = torch.cuda.mem_get_info(self.name)
        used = max(self._free_at_start - free, loaded_bytes + self._working_bytes)
        return kv_room_bytes(self._context, used=used, free=free, total=total), self._working_bytes


class Interpreter(Device):
    """The CPU, for tests. Work is done by the time it is queued, and a replay runs its function again."""

    name = torch.device("cpu")
    chip = Chip(capability=90, multiprocessors=4, shared_bytes=227 * 1024, native_fp8=False)

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        check_interpreter(context.config.dtype)
        torch.set_num_threads(context.threads)

    @contextmanager
    def running(self) -> Iterator[None]:
        with np.errstate(all="ignore"):  # The kernels count on infinities and NaN, as a GPU gives them.
            yield

    def mark(self) -> Marker:
        return _Reached()

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8)

    def capture(self, forwards: list[Forward]) -> list[Forward]:
        return forwards

    def drop_captures(self) -> None:
        """A function holds nothing of the device's."""

    def cache_room_bytes(self, rehearse: Callable[[], None]) -> int:
        return self._context.host_cache_bytes()


class _Reached:
    def query(self) -> bool:
        return True


@cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """A model and its drafter read each other's results, so they share one."""
    return torch.cuda.Stream(device)


def describe_chip(device: torch.device) -> Chip:
    if device.type == "cpu":
        return Interpreter.chip
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    try:
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
    except subprocess.CalledProcessError as error:
        raise ModelError(
            "Triton could not build its launcher, as the compiler's output in the log shows: "
            "install Python's headers (python3-dev on Debian and Ubuntu)"
        ) from error
    return Chip(capability, found.multi_processor_count, limits["max_shared_mem"], capability >= 89, found.name)


def open_device(context: RankContext) -> Device:
    return Gpu(context) if context.config.device == "cuda" else Interpreter(context)
