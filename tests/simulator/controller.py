"""The controller's shell with no I/O: it calls the real engine as `cluster.controller` does, a little each turn."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from random import Random

from lockstep.cluster.engine.config import EpochConfig
from lockstep.cluster.engine.engine import Engine
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.protocol.faults import Fault, root_cause
from lockstep.cluster.protocol.request import Output, Request
from lockstep.workers.protocol.block_tables import NULL_BLOCK
from lockstep.workers.protocol.steps import StepMasks, StepResult
from tests.simulator.group import Group
from tests.simulator.model import mask_after
from tests.simulator.queue_referee import QueueReferee
from tests.simulator.referee import Referee
from tests.simulator.scenario import Injection, Scenario

_TURN_S = 0.05
_STEP_TIMEOUT_S = 30.0
_FLAKES_AT_MOST = 12
"""Faults must stop at last, so that the end of every request can be demanded."""


class Controller:
    """Forms a group, serves with it, winds it up, and forms the next."""

    def __init__(
        self, scenario: Scenario, rng: Random, referee: Referee, tally: Counter[str], orphans: Group | None = None
    ) -> None:
        """`orphans` are the ranks of a lost controller. Their memory is kept, with all that they wrote in it."""
        self._scenario, self._rng, self._referee, self._tally = scenario, rng, referee, tally
        self.engine = Engine(scenario.config)
        self.outputs: list[Output] = []
        """On their way to the ingress."""
        self._now = self._ready_at = 0.0
        self._requests: dict[str, Request] = {}
        self._group: Group | None = None
        self._last_group = orphans
        self._undiagnosed: list[Fault] = []
        self._unmasked: dict[Sequence, None] = {}
        self._late_results: list[StepResult] = []
        self._tensor_size, self._num_blocks = scenario.tensor_size, scenario.num_blocks
        self._flaky_ranks: set[int] = set()
        self._flakes_left = _FLAKES_AT_MOST
        self._was_unhealthy = False
        self.queue = QueueReferee(tally)
        self.engine.next_epoch()

    @property
    def idle(self) -> bool:
        """Whether it is ready, with nothing in flight or on its way."""
        quiet = self._group is not None and not self._group.faults and not self._group.steps_in_flight
        return quiet and self.engine.state == "ready" and not self.outputs

    def die(self) -> Group | None:
        self._disband()
        return self._last_group

    def check_empty(self) -> None:
        assert self.engine.is_empty, f"the engine still has requests: {self.engine.stats()}"

    def submit(self, requests: list[Request]) -> None:
        self._requests.update((request.id, request) for request in requests)
        waiting = self.engine.stats().waiting + len(requests)
        self.queue.see_arrivals(requests)
        self.engine.add(requests)
        self._pump(waiting)

    def reset_prefix_cache(self, salt_prefix: str) -> None:
        self.engine.reset_prefix_cache(salt_prefix)

    def cancel(self, request_id: str) -> None:
        if self._group is not None and int(request_id) in self._group.in_flight:
            self._tally["aborts with a step in flight"] += 1
            self._referee.see_withdrawal(self._requests[request_id])
        elif self._undiagnosed and request_id in self._requests:
            # Its latest failure has yet to be counted, and will count as a first one.
            self._referee.see_withdrawal(self._requests[request_id])
        self.queue.see_end(request_id)
        self.engine.abort(request_id)
        self._pump()

    def turn(self) -> None:
        self._now += _TURN_S
        if self._group is not None:
            self._serve(self._group)
        elif self._rng.random() < 0.5:
            if self._undiagnosed:
                self._diagnose()
            else:
                self._form()
        if self._late_results and self._rng.random() < 0.05:
            self._tally["late results"] += 1
            self.engine.commit(self._late_results.pop(), self._now)
        self._make_masks()
        self.engine.tick(self._now)
        self._pump()

    def inject(self, injection: Injection) -> None:
        rank, group = self._rng.randrange(self._tensor_size * self._scenario.stages), self._group
        if injection == "flaky_device":
            self._flaky_ranks.add(rank)
        elif injection == "lose_node":
            self._tensor_size = max(1, self._tensor_size - 1)
            self._num_blocks = max(
                self._scenario.demand.blocks(2), self._rng.randint(self._num_blocks // 3, self._num_blocks)
            )
            self._break(Fault("died", "its node was lost", rank))
        elif injection == "outage":
            if group is None and not self._undiagnosed:
                self._pass_time(2 * self._scenario.config.recovery_timeout_s)
                self._break(Fault("no_room", "no room"))
        elif injection in ("kill", "freeze"):
            self._break(Fault("died" if injection == "kill" else "frozen", injection, rank))
        elif group is not None and injection == "controller_bug":
            if not group.faults:
                self.engine.salvage()
                self.queue.see_bug()
                self._end_epoch([Fault("controller", "a bug")], suspects=self._requests.values())
        elif group is not None and injection == "corrupt_table":
            group.corrupt_table()
        elif group is not None:
            group.next_symptom = "raised" if injection == "exception" else "out_of_memory"

    def _break(self, fault: Fault) -> None:
        if self._group is not None:
            if not self._group.faults:
                self._group.fail(fault.kind, fault.rank)
        elif not self._undiagnosed:
            self._end_epoch([fault])

    def _form(self) -> None:
        config = self._scenario.config
        self._group = Group(self._scenario, self._rng, self._tensor_size, self._num_blocks)
        self._referee.context = self._scenario.demand.context(self._num_blocks, config.max_model_len)
        demand, switch = self._scenario.demand, self._scenario.rope_switch
        kept = self._last_group is not None and self._group.inherit(self._last_group)
        offered = EpochConfig(self._num_blocks, demand.kinds, switch, self._group.layout, demand.states, kept)
        self.engine.begin_epoch(replace(offered, compute_bound_decodes=1 + self._num_blocks % 3))
        stats = self.engine.stats()
        self._tally["caches kept"] += stats.cache_epoch < stats.epoch
        self._tally["caches kept, with recurrent state"] += stats.cache_epoch < stats.epoch and bool(demand.states)
        self._tally["new controllers on a kept cache"] += kept and stats.epoch == 1

    def _serve(self, group: Group) -> None:
        # A fault takes a while to be seen, and until then results arrive and plans go out.
        if group.faults and self._rng.random() < 0.5:
            if root_cause(group.faults).kind == "frozen":
                self._pass_time(_STEP_TIMEOUT_S)
            self._end_epoch(group.faults)
            return
        if self._rng.random() < 0.8:
            group.compute(self._flaky_ranks if self._flakes_left > 0 else set())
        if (result := group.receive()) is not None:
            self._tally["steps"] += 1
            self.engine.commit(result, self._now)
        elif self._num_blocks < self._scenario.num_blocks and not group.faults and self._rng.random() < 0.02:
            self._grow()

    def _make_masks(self) -> None:
        for sequence in [sequence for sequence in self._unmasked if self._rng.random() < 0.6]:
            del self._unmasked[sequence]
            self.engine.give_mask(sequence, mask_after(sequence.tokens))

    def _grow(self) -> None:
        if self.engine.state == "ready":
            self._tally["groups grown back"] += 1
            self._tensor_size, self._num_blocks = self._scenario.tensor_size, self._scenario.num_blocks
            self._disband()
            self.engine.suspend(self._now)
            self.engine.next_epoch()

    def _end_epoch(self, faults: list[Fault], suspects: Iterable[Request] | None = None) -> None:
        self._tally[f"epochs ended: {root_cause(faults).kind}"] += 1
        self._flakes_left -= root_cause(faults).kind == "device"
        if suspects is None:
            self._referee.see_failure(self._group)
        else:
            self._referee.see_bug(suspects)
        self._disband()
        self._undiagnosed = faults
        self.engine.end_epoch(self._now)

    def _disband(self) -> None:
        if self._group is not None:
            self._late_results += [result for results in self._group.travelling for result in results]
            self._tally["starts inside a block"] += self._group.starts_inside_a_block
            self._group.disband()
            self._last_group = self._group
        self._group = None

    def _diagnose(self) -> None:
        remedy = self.engine.diagnose(self._undiagnosed, self._now)
        self._undiagnosed = []
        self._flaky_ranks -= remedy.retire_ranks
        self._tally["devices retired"] += len(remedy.retire_ranks)
        self._tally["whole-group restarts"] += remedy.restart_group
        self._pump()
        self._pass_time(remedy.wait_s)
        self.engine.next_epoch()

    def _pass_time(self, duration_s: float) -> None:
        self._now += duration_s
        self.engine.tick(self._now)
        self._pump()

    def _pump(self, waiting: int = 0) -> None:
        state = self.engine.state
        self._ready_at = self._now if state == "ready" else self._ready_at
        if state == "unhealthy" and not self._was_unhealthy:
            self._tally["spells unhealthy"] += 1
            self._referee.see_unhealthy(down_s=self._now - self._ready_at)
        self._was_unhealthy = state == "unhealthy"
        outputs = self.engine.take_outputs()
        for output in outputs:
            if output.error is not None:
                self.queue.see_end(output.id)
        if self._group is not None:
            self._feed(self._group)
        for output in outputs:
            if output.error is not None:
                request = self._requests[output.id]
                self._referee.see_error(request, output.error, unhealthy=state == "unhealthy", waiting=waiting)
            self.outputs.append(output)

    def _feed(self, group: Group) -> None:
        preemptions, unchunked = self.engine.stats().preemptions, group.unchunked_prefills
        awaited = self.engine.masks_awaited
        for command in self.engine.commands(drop_late_masks=awaited > 0 and self._rng.random() < 0.3):
            if isinstance(command, StepMasks):
                self._tally["masks in time"] += len(command.masks)
                self._tally["masks too late"] += len(command.masks) < awaited
                awaited = 0
                group.send_masks(command)
            else:
                self._tally["drafts"] += len(command.drafts or ())
                self._tally["blocks dropped from a table"] += int((command.table_edits[:, 3] == NULL_BLOCK).sum())
                self._tally["adapters loaded"] += len(command.adapter_loads or ())
                self._tally["steps with two adapters and the base"] += len(set(command.adapter_slots or ())) > 2
                group.broadcast(command)
                self._tally["steps planned in a burst"] += group.steps_in_flight > group.layout.max_steps_in_flight
                self._tally["steps that filled a pipeline"] += group.steps_in_flight == group.layout.stages > 2
                self._tally["drafts made ahead"] += len(command.next_drafts or ())
        for start in self.engine.take_starts():
            self.queue.see_start(start.request_id)
        self._unmasked.update(dict.fromkeys(self.engine.take_mask_requests()))
        stats = self.engine.stats()
        self._tally["preemptions"] += stats.preemptions - preemptions
        self._tally["unchunked prefills"] += group.unchunked_prefills - unchunked
        if not group.steps_in_flight and not self._unmasked:
            assert stats.kv_blocks_in_use == 0, f"{stats.kv_blocks_in_use} blocks have leaked"
