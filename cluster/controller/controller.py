"""The controller: the thin shell that gives an engine its ranks and its clock."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from functools import wraps
from typing import Concatenate, ParamSpec

from lockstep.cluster.controller.mask_maker import MaskMaker
from lockstep.cluster.controller.meter import GroupMeter
from lockstep.cluster.controller.requests import RequestRecord, RequestTable
from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.engine import CanaryError, Engine
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.launcher import Launcher
from lockstep.cluster.group.worker_group import TICK_S, EpochEndedError, WorkerGroup
from lockstep.cluster.metrics import catalog
from lockstep.cluster.protocol.channel import Channel
from lockstep.cluster.protocol.messages import GroupStatus, RankStatus
from lockstep.cluster.protocol.request import Output, Request, RequestError
from lockstep.workers.protocol.steps import StepMasks, StepResult

logger = logging.getLogger("lockstep.controller")

_MASK_PATIENCE_S, _PATIENCE_A_MASK_S = 0.005, 0.0002
"""How long a step waits for its masks, once the tokens that decide them are known. Its forward pass runs meanwhile."""

P = ParamSpec("P")


class StartupError(Exception):
    """The group never became ready."""


def _survives_bugs(
    method: Callable[Concatenate["Controller", P], None],
) -> Callable[Concatenate["Controller", P], None]:
    """Keep an exception from reaching the caller, which may be the channel of a rank that did nothing wrong."""

    @wraps(method)
    def guarded(self: "Controller", /, *arguments: P.args, **options: P.kwargs) -> None:
        try:
            method(self, *arguments, **options)
        except Exception as error:
            self._note_bug(error)

    return guarded


class Controller:
    """Runs on one event loop. In steady state a rank's result leads straight to the next plan, with no task."""

    def __init__(self, engine_config: EngineConfig, group_config: GroupConfig, launcher: Launcher) -> None:
        self.id = secrets.token_hex(4)
        self.engine = Engine(engine_config)
        self.group = WorkerGroup(group_config, launcher, self._on_result, self._note_bug, self._log_stage)
        self.requests: RequestTable = {}
        self.meter = GroupMeter(engine_config, group_config.size, self.requests)
        self._masks = MaskMaker(group_config.worker.model, group_config.tokenizer, self._on_mask)
        self._mask_deadline: asyncio.TimerHandle | None = None
        self.on_outputs: Callable[[list[Output]], None] = lambda _: None
        """A request leaves `requests` once this has been given its last output."""
        self.on_scheduled: Callable[[list[str]], None] = lambda _: None
        """Given the requests that begin a prefill in a step."""
        self.on_status: Callable[[], None] = lambda: None
        """Called at every tick, and when the state changes or the engine falls idle."""
        self.crash: BaseException | None = None
        """Set if a bug has stopped recovery itself, so that the controller must be replaced."""
        self._steps, self._step_ended_at = 0, 0.0
        self._growing = False
        self._settled = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, announce: Callable[[], Awaitable[None]] | None = None) -> None:
        """Return once a generation has passed through every rank, or stop and raise `StartupError`.

        `announce` is awaited while the ranks start, once nothing is left that could keep this process from answering.
        """
        await self.group.roster.start()
        self._tasks = [asyncio.create_task(self._run_epochs()), asyncio.create_task(self._run_ticks())]
        for task in self._tasks:
            task.add_done_callback(self._note_crash)
        await self._masks.prepare()
        if announce is not None:
            await announce()
        await self._settled.wait()
        if self.engine.state != "ready":
            await self.stop()
            raise StartupError(repr(self.crash) if self.crash else self.engine.stats().incidents[-1].cause)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._masks.close()
        await self.group.roster.close()

    def submit(self, requests: list[Request], owner: Channel | None = None, is_traced: bool = False) -> None:
        """Take the requests, or raise if even an engine with no scheduler cannot."""
        now = time.monotonic()
        for request in requests:
            self.requests[request.id] = RequestRecord(request, now, owner=owner, is_traced=is_traced)
        try:
            self.engine.add(requests)
        except Exception as error:
            self._note_bug(error, requests)
        self._pump()

    def reset_prefix_cache(self, salt_prefix: str) -> None:
        self.engine.reset_prefix_cache(salt_prefix)

    def cancel(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._abort(request_id)
        self._pump()

    def status(self) -> GroupStatus:
        ranks = [
            RankStatus(
                rank=rank,
                pid=link.hello.pid,
                node=link.hello.node_address,
                device=link.loaded.device if link.loaded else None,
                table_digest=f"{link.digest:016x}",
                threads=link.loaded.threads if link.loaded else None,
                weight_bytes=link.loaded.weight_bytes if link.loaded else None,
                weights_kept=bool(link.loaded and link.loaded.inherited),
                stage=self.group.layout.coordinates(rank)[0],
            )
            for rank, link in enumerate(self.group.ranks)
        ]
        return GroupStatus(
            id=self.id,
            state=self.engine.state,
            controller_pid=os.getpid(),
            collective=self.group.collective,
            steps=self._steps,
            spares=len(self.group.roster.warm_spares),
            ranks=ranks,
            backend=self.group.backend,
            failed_kernels=self.group.failed_kernels,
            **vars(self.engine.stats()),
        )

    async def _run_epochs(self) -> None:
        while True:
            try:
                self.engine.begin_epoch(await self.group.form(self.engine.next_epoch()))
                self._log_stage("running a test request")
                self._pump()
                await self.group.ended.wait()
            except EpochEndedError:
                pass
            except Exception as error:
                self._note_bug(error)
            self._cancel_mask_deadline()
            if self._growing:
                await self._grow()
            else:
                await self._recover()

    async def _grow(self) -> None:
        logger.info("group %s: there is room for more ranks again, re-sharding", self.id)
        self._growing = False
        self.engine.suspend(time.monotonic())
        await self.group.wind_up()

    async def _recover(self) -> None:
        self.engine.end_epoch(time.monotonic())
        self.on_status()
        remedy = self.engine.diagnose(await self.group.wind_up(), time.monotonic())
        incident, state = self.engine.stats().incidents[-1], self.engine.state
        self.meter.tally.add(catalog.INCIDENTS, label=incident.kind)
        if state == "unhealthy" and not self._settled.is_set():
            self._settled.set()  # `start` reports it.
        else:
            logger.error("group %s, epoch %d: %s; %s, %s", self.id, incident.epoch, incident.cause, state, remedy)
        self._pump()
        self.on_status()
        self.group.apply(remedy)
        await asyncio.sleep(remedy.wait_s)

    async def _run_ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._tick()
            self.on_status()

    @_survives_bugs
    def _tick(self) -> None:
        serving = self.engine.state == "ready"
        self.group.tick(serving=serving)
        self.engine.tick(time.monotonic())
        if serving and self.group.could_grow and not self.group.ended.is_set():
            self._growing = True
            self.group.ended.set()
        self._pump()

    @_survives_bugs
    def _abort(self, request_id: str) -> None:
        record = self.requests.pop(request_id, None)
        self.engine.abort(request_id)
        if record is not None:
            self.meter.left(record)

    def _on_result(self, result: StepResult) -> None:
        was_ready = self.engine.state == "ready"
        self._steps += 1
        self._step_ended_at = ended_at = max(self._step_ended_at, time.monotonic() - result.held_s)
        self.meter.stepped(result, ended_at, is_canary=not was_ready)
        try:
            self.engine.commit(result, ended_at)
        except CanaryError as error:
            self.group.record_fault("refused", str(error))
        self._pump(ended_at)
        if not was_ready and self.engine.state == "ready" and not self.group.ended.is_set():
            self._announce_ready()

    def _log_stage(self, stage: str) -> None:
        logger.info("group %s, epoch %d: %s", self.id, self.engine.stats().epoch, stage)

    def _announce_ready(self) -> None:
        layout, stats = self.group.layout, self.engine.stats()
        ranks = f"{layout.tensor_size} ranks over {self.group.collective}" if layout.tensor_size > 1 else "1 rank"
        logger.info(
            "group %s, epoch %d: ready on %s, with %d KV blocks and a context of %d tokens",
            self.id,
            stats.epoch,
            f"{layout.stages} stages of {ranks}" if layout.stages > 1 else ranks,
            stats.kv_blocks_total,
            stats.max_model_len,
        )
        self._settled.set()
        self.on_status()

    @_survives_bugs
    def _on_mask(self, sequence: Sequence, mask: bytes | RequestError) -> None:
        self.engine.give_mask(sequence, mask)
        self._pump()

    @_survives_bugs
    def _feed(self, *, drop_late_masks: bool = False) -> None:
        if self.group.ended.is_set():
            return
        for command in self.engine.commands(drop_late_masks=drop_late_masks):
            self.group.broadcast(command)
            if isinstance(command, StepMasks):
                self._cancel_mask_deadline()
            else:
                self.meter.planned(command, starts := self.engine.take_starts(), time.monotonic())
                if starts:
                    self.on_scheduled([request_id for request_id, _ in starts])
        for sequence in self.engine.take_mask_requests():
            self._masks.ask(sequence)
        if self._mask_deadline is None and (awaited := self.engine.masks_awaited):
            patience_s = _MASK_PATIENCE_S + _PATIENCE_A_MASK_S * awaited
            self._mask_deadline = asyncio.get_running_loop().call_later(patience_s, self._drop_late_masks)

    def _drop_late_masks(self) -> None:
        self._mask_deadline = None
        self._feed(drop_late_masks=True)
        self._pump()

    def _cancel_mask_deadline(self) -> None:
        if self._mask_deadline is not None:
            self._mask_deadline.cancel()
            self._mask_deadline = None

    @_survives_bugs
    def _pump(self, produced_at: float | None = None) -> None:
        """Keep the ranks fed, and then pass on what they have produced."""
        self._feed()
        if not (outputs := self.engine.take_outputs()):
            return
        try:
            if self.engine.is_empty:
                self.on_status()  # First, so that a client who has its answer sees a status no older.
            self.meter.produced(outputs, produced_at or time.monotonic())
        finally:
            self.on_outputs(outputs)  # The engine has let them go, so a stream would have a gap without them.
            for output in outputs:
                if output.finish_reason or output.error:
                    self.requests.pop(output.id, None)
                if output.error is not None and output.error.kind == "failed":
                    logger.error("group %s: sequence %s failed: %s", self.id, output.id, output.error.message)

    def _note_bug(self, error: Exception, arriving: Collection[Request] = ()) -> None:
        """End the epoch for a fault of the controller's own. The ranks keep their processes and weights."""
        logger.critical("group %s: the controller has a bug", self.id, exc_info=error)
        self.group.record_fault("controller", f"the controller has a bug ({type(error).__name__}: {error})")
        self.engine.salvage(arriving)

    def _note_crash(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled():
            self.crash = task.exception()
            logger.critical("group %s: the controller has a bug", self.id, exc_info=self.crash)
            self._settled.set()
