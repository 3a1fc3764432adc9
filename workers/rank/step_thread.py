"""A rank's step thread: it obeys its controller's commands, in order."""

import logging
import pkgutil
import time
from typing import Any

from lockstep.workers.errors import AbortedError, CollectiveError, DeviceError, DigestMismatchError, ModelError
from lockstep.workers.memory.opening import open_memory
from lockstep.workers.planning.speed import slow_operations
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.connection import Connection
from lockstep.workers.protocol.messages import (
    Done,
    Failed,
    FailureKind,
    Host,
    Hosting,
    HostLink,
    Join,
    Joined,
    KernelsFailed,
    Leave,
    Left,
    Load,
    Loaded,
    LoadProgress,
    Warm,
)
from lockstep.workers.protocol.steps import StepMasks, StepPlan
from lockstep.workers.rank.control_thread import Control
from lockstep.workers.rank.runner import ForwardedStep, LaunchedStep, Runner
from lockstep.workers.rank.step_link import StepLink

logger = logging.getLogger("lockstep.rank")

_KINDS: dict[type[Exception], FailureKind] = {
    AbortedError: "aborted",
    CollectiveError: "collective",
    DeviceError: "device",
    DigestMismatchError: "digest",
    MemoryError: "out_of_memory",
    ModelError: "refused",
}
_PROGRESS_INTERVAL_S = 0.5
_DEVICE_POLL_S = 0.001
_IDLE_S = 0.02


class Rank:
    def __init__(self, steps: Connection, control: Control) -> None:
        self._steps, self._control = StepLink(steps), control
        self._runner: Runner | None = None
        self._epoch: int | None = None
        self._unsampled: ForwardedStep | None = None
        self._running: LaunchedStep | None = None
        self._reported_at = 0.0

    def serve(self) -> None:
        """Run until the connection closes."""
        while True:
            if self._running is None and self._epoch is not None and not self._steps.wait_readable(_IDLE_S):
                self._do_chores()
            # While the device works on one step, the next plan is taken as soon as it comes.
            busy = self._running is not None and not self._steps.wait_readable(_DEVICE_POLL_S)
            command = None if busy else self._steps.receive()
            try:
                if command is not None:
                    self._obey(command)
                if self._running is not None and self._running.samples.done():
                    self._finish_step(None)
            except Exception as error:
                self._epoch = self._running = None
                failure = _describe(error)
                self._steps.send(failure)  # First: if the controller has hung up, this raises, and nothing is wrong.
                if failure.kind in ("raised", "device"):
                    logger.exception("a command failed")
                if isinstance(command, Leave):
                    return  # A process that cannot leave one epoch is of no use to the next.

    def _do_chores(self) -> None:
        assert self._runner is not None
        for _ in self._runner.backend.chores():
            if self._steps.wait_readable(0):
                return

    def _obey(self, command: Any) -> None:
        match command:
            case StepPlan() if command.epoch == self._epoch:
                assert self._runner is not None
                self._control.step = command.step
                if command.masked and self._runner.context.spec.is_last_stage:
                    self._unsampled = self._runner.forward(command)
                    self._finish_step(None)  # The masks depend on its result.
                else:
                    self._finish_step(self._runner.launch(command))
            case StepMasks() if command.epoch == self._epoch:
                assert self._runner is not None and self._unsampled and self._unsampled.plan.step == command.step
                self._finish_step(self._runner.sample(self._unsampled, command.masks))
            case Warm():
                warm(command.config)
                self._steps.send(Done())
            case Load():
                self._steps.send(self._load(command))
            case Host():
                assert self._runner is not None
                self._steps.send(Hosting(self._runner.peers.host(command)))
            case HostLink():
                assert self._runner is not None
                self._steps.send(Hosting(self._runner.peers.host_link(command)))
            case Join():
                self._steps.send(self._join(command))
            case Leave():
                self._leave()
                self._steps.send(Left(command.epoch))

    def _finish_step(self, following: LaunchedStep | None) -> None:
        step, self._running = self._running, following
        if step is not None:
            assert self._runner is not None
            self._steps.send_result(self._runner.finish(step))

    def _load(self, command: Load) -> Loaded | KernelsFailed:
        if self._runner is not None:
            self._runner.backend.close()
            self._runner = None
        self._control.memory.release()
        self._control.memory = memory = open_memory(command)
        config, placement, runner_class = command.config, command.placement, _runner_class(command.config.runner_cls)
        if not memory.is_inherited and (failures := runner_class.check_kernels(config, placement)):
            return KernelsFailed(failures)
        self._steps.may_hold = config.stages == 1
        self._runner = runner = runner_class(config, placement, self._control.watch, self._report, memory)
        backend, context = runner.backend, runner.context
        kinds, room = list(context.spec.cache.kinds), backend.kv_blocks_room()
        room, notes = memory.keep(lambda: (room, backend.describe_paths()))  # The kept cache itself takes room.
        memory.seal()
        if slow := slow_operations(context.spec, context.config):
            notes.append(f"these operations run in plain PyTorch, which is slower than a kernel: {', '.join(slow)}")
        held = (backend.device, context.threads, backend.weight_bytes, room)
        return Loaded(*held, kinds, context.rope_switch, notes, context.spec.cache.states, memory.is_inherited)

    def _report(self, progress: LoadProgress) -> None:
        if time.monotonic() - self._reported_at > _PROGRESS_INTERVAL_S:
            self._reported_at = time.monotonic()
            self._steps.send(progress)

    def _join(self, command: Join) -> Joined:
        assert self._runner is not None
        self._control.enter(command.epoch)
        self._runner.peers.connect(command)
        self._control.memory.open_cache(command.num_blocks)
        self._runner.backend.join(self._runner.peers.collective, command.num_blocks, is_awaited=command.is_awaited)
        self._epoch = command.epoch
        return Joined(self._control.memory.stamp_cache(command.stamp))

    def _leave(self) -> None:
        self._epoch = self._running = None
        if self._runner is not None:
            self._runner.backend.leave()
            self._runner.peers.close()
        self._control.enter(None)


def warm(config: WorkerConfig) -> None:
    _runner_class(config.runner_cls).warm(config)


def _runner_class(name: str) -> type[Runner]:
    runner_class: type[Runner] = pkgutil.resolve_name(name)
    return runner_class


def _describe(error: Exception) -> Failed:
    for error_class, kind in _KINDS.items():
        if isinstance(error, error_class):
            return Failed(kind, str(error) or type(error).__name__)
    # torch's classes are told by name, as a CPU rank may never import it.
    name, text = type(error).__name__, str(error).partition("\n")[0]
    if name == "OutOfMemoryError":
        return Failed("out_of_memory", text)
    if name == "DistBackendError":
        return Failed("collective", text)
    return Failed("device" if name == "AcceleratorError" or "CUDA error" in text else "raised", f"{name}: {text}")
