"""The controller's end of one rank process: its two connections, its heartbeat, and what it has loaded."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from lockstep.cluster.protocol.channel import Channel
from lockstep.cluster.protocol.faults import FaultKind
from lockstep.workers.protocol.messages import (
    Abort,
    Dismiss,
    Failed,
    Hello,
    KernelFailure,
    KernelsFailed,
    Leave,
    Left,
    Load,
    Loaded,
    LoadProgress,
    Ping,
    Placement,
    Pong,
)
from lockstep.workers.protocol.steps import StepResult

logger = logging.getLogger("lockstep.group")

T = TypeVar("T")

_PROGRESS_LOG_INTERVAL_S = 2.0
_DISMISSAL_S = 1.0


class RankError(Exception):
    """A command failed, or the process was lost before it answered. `on_fault` has been told."""


class RankLink:
    def __init__(self, hello: Hello, steps: Channel, control: Channel) -> None:
        self.hello = hello
        self.device_index = hello.device_index or 0
        self.connected_at = time.monotonic()
        self.lost = asyncio.Event()
        self.loaded: Loaded | None = None
        self.failed_kernels: list[KernelFailure] = []
        """Why the last load was not carried out, if it was for its back end's kernels."""
        self.collective_host: str | None = None
        """The address on which it last joined other ranks."""
        self.last_pong = Pong(0, -1)
        self.digest = 0
        self.unanswered_pings = 0
        self.on_result: Callable[[StepResult], None] = lambda _: None
        self.on_fault: Callable[[FaultKind, str], None] = lambda kind, reason: None
        self._steps, self._control = steps, control
        self._turn = asyncio.Lock()
        self._reply: asyncio.Future[Any] | None = None
        self._leaving = False
        self._last_load: Load | None = None
        self._loading: asyncio.Task[None] | None = None
        self._stacks: asyncio.Future[str] | None = None
        self._logged_at = time.monotonic()
        steps.max_unsent_bytes = math.inf  # The scheduler bounds the plans in flight, and each of them may be large.
        steps.on_message, control.on_message = self._on_step_message, self._on_pong
        steps.on_close = control.on_close = lambda: self.drop("died", f"process {hello.pid} died")

    @property
    def placement(self) -> Placement | None:
        return self._last_load.placement if self._last_load else None

    def report_bugs_to(self, on_bug: Callable[[Exception], None]) -> None:
        """Keep the connections open if a message's handler raises: a closed one would be taken for a dead rank."""
        self._steps.on_bug = self._control.on_bug = on_bug

    def send_plan(self, frame: bytes) -> None:
        self._steps.send_frame(frame)

    async def call(self, command: object, *reply_classes: type[T]) -> T:
        """Send a command after any earlier one has been answered, or raise `RankError`."""
        async with self._turn:
            if self.lost.is_set():
                raise RankError
            self._reply = asyncio.get_running_loop().create_future()
            self._steps.send(command)
            reply = await self._reply
        if not isinstance(reply, reply_classes):
            raise RankError
        return reply

    def load(self, command: Load) -> "asyncio.Task[None]":
        """Start loading a shard, unless it is there or on its way. It goes on whatever happens to other ranks."""
        is_new = self._last_load is None or replace(self._last_load, inherit=command.inherit) != command
        if self._loading is None or is_new or (self._loading.done() and self.loaded is None):
            self._last_load, self.loaded, self.failed_kernels = command, None, []
            self._loading = asyncio.create_task(self._load(command))
        return self._loading

    async def leave(self, epoch: int) -> None:
        """Return once the rank is out of `epoch`, or lost. Whatever it still sends until then is dropped."""
        self._leaving = True
        self._control.send(Abort(epoch))
        self._answer(None)
        try:
            await self.call(Leave(epoch), Left)
        except RankError:
            pass
        finally:
            self._leaving = False

    async def dismiss(self) -> None:
        """Give the process a moment to free its kept memory, which would otherwise wait for an heir."""
        self.on_fault = lambda kind, reason: None
        self._control.send(Dismiss())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.lost.wait(), _DISMISSAL_S)

    def ping(self) -> None:
        self.unanswered_pings += 1
        self._control.send(Ping())

    async def describe_stacks(self, timeout_s: float) -> str:
        self._stacks = asyncio.get_running_loop().create_future()
        self._control.send(Ping(with_stacks=True))
        done, _ = await asyncio.wait([self._stacks], timeout=timeout_s)
        stacks = self._stacks.result().rstrip() if done else "it does not answer"
        return f"process {self.hello.pid}, last at step {self.last_pong.step}:\n{stacks}"

    def drop(self, kind: FaultKind | None = None, reason: str = "") -> None:
        """Give the process up, so that it is killed and replaced. With a `kind`, that is a fault."""
        if not self.lost.is_set():
            self.lost.set()
            self._steps.close()
            self._control.close()
            if kind is not None:
                self.on_fault(kind, reason)
            self._answer(None)

    async def _load(self, command: Load) -> None:
        try:
            reply = await self.call(command, Loaded, KernelsFailed)
        except RankError:
            return
        if command != self._last_load:
            return
        if isinstance(reply, KernelsFailed):
            self.failed_kernels = reply.failures
        elif isinstance(reply, Loaded):
            self.loaded = reply

    def _answer(self, reply: object) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(reply)

    def _on_step_message(self, message: object) -> None:
        if isinstance(message, StepResult):
            self.digest = message.digest
            self.on_result(message)
        elif isinstance(message, LoadProgress):
            self._log_progress(message)
        else:
            if isinstance(message, Failed):
                self.on_fault(message.kind, message.reason)
            if isinstance(message, Left) or not self._leaving:
                self._answer(message)

    def _on_pong(self, pong: Pong) -> None:
        self.last_pong, self.unanswered_pings = pong, 0
        if pong.stacks is not None and self._stacks is not None and not self._stacks.done():
            self._stacks.set_result(pong.stacks)

    def _log_progress(self, progress: LoadProgress) -> None:
        if self.placement is not None and time.monotonic() - self._logged_at > _PROGRESS_LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            rank = self.placement.stage * self.placement.world_size + self.placement.rank
            logger.info("rank %d: %s, %.0f%%", rank, progress.stage, 100 * progress.fraction)
