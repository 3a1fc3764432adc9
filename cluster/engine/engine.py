"""The engine: it keeps a group's requests across epochs, and decides which of them each epoch may run.

    begin_epoch ─▶ plan, commit, plan, commit, ... ─▶ end_epoch ─▶ diagnose ─▶ begin_epoch

Every epoch starts with an empty cache and a canary, a tiny generation that runs alone. Whatever ended the
last one, the cure is the same: compute the known tokens again.
"""

from dataclasses import replace

from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.recovery.health import Recovery, Remedy
from lockstep.cluster.engine.recovery.isolation import Isolation
from lockstep.cluster.engine.recovery.step_budget import StepBudget
from lockstep.cluster.engine.scheduler import Scheduler
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.protocol.faults import Fault, root_cause
from lockstep.cluster.protocol.request import ErrorKind, Output, Request, RequestError
from lockstep.workers.protocol.cache_layout import NO_WINDOWS, Windows
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import StepPlan, StepResult

_CANARY = "\0canary"


class CanaryError(Exception):
    """The ranks ran the canary, but what they computed is not finite."""


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.epoch = 0
        self.max_model_len = config.max_model_len
        """The effective context: no more than the KV cache holds."""
        self.recovery = Recovery(config.recovery_timeout_s)
        self.scheduler: Scheduler | None = None
        """None between epochs."""
        self.sequences: dict[str, Sequence] = {}
        self._isolation = Isolation()
        self._scheduled: set[str] | None = set()
        """The requests that the scheduler has been given; None if it has them all."""
        self._involved: dict[str, int] = {}
        self._failed_tokens = 0
        self._budget = StepBudget(config.max_num_batched_tokens)
        self._outputs: list[Output] = []
        self._committing: list[tuple[Sequence, int]] = []
        """The sequences of the step that is being committed, each with its `next_position` from before."""

    @property
    def running(self) -> int:
        return 0 if self.scheduler is None else len(self.scheduler.running) - (_CANARY in self.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self.sequences) - self.running

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def has_taken(self, request_id: str) -> bool:
        """Whether the request is here, or its last output is."""
        return request_id in self.sequences or any(output.id == request_id for output in self._outputs)

    def add(self, requests: list[Request]) -> None:
        """Take the sequences of one client request. For load they are refused all together or not at all."""
        waiting = self.waiting + len(requests)
        for request in requests:
            assert request.id not in self.sequences and request.first_position < request.prompt_len + request.max_tokens
            self.sequences[request.id] = sequence = Sequence(request)
            if self.recovery.state == "unhealthy":
                self._refuse(request.id, "unavailable", self._outage())
            elif waiting > self.config.max_waiting_seqs and not request.resumed:
                self._refuse(request.id, "overloaded", describe_overload(waiting, self.config.max_waiting_seqs))
            elif self._check_fit(sequence) and self.scheduler is not None and self._scheduled is None:
                self.scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        if self.sequences.pop(request_id, None) is not None:
            self._isolation.forget(request_id)
            if self._scheduled is not None:
                self._scheduled.discard(request_id)
            if self.scheduler is not None:
                self.scheduler.remove(request_id)

    def give_mask(self, sequence: Sequence, mask: bytes | RequestError) -> None:
        """Take a mask that `scheduler.masks` wanted, or the reason that there can be none."""
        if isinstance(mask, bytes):
            sequence.mask = mask
        elif self.sequences.get(sequence.id) is sequence:
            self._refuse(sequence.id, mask.kind, mask.message)

    def next_epoch(self) -> int:
        """Number the epoch that the ranks are about to form."""
        self.epoch += 1
        self._involved = {}
        return self.epoch

    def begin_epoch(self, num_blocks: int, windows: Windows = NO_WINDOWS, rope_switch: int | None = None) -> None:
        self.scheduler = Scheduler(self.config, self.epoch, num_blocks, windows, rope_switch)
        self.max_model_len = self.scheduler.context
        for sequence in list(self.sequences.values()):
            self._check_fit(sequence)
        self._scheduled = set()
        canary = Request(_CANARY, [0], 1, min(2, self.max_model_len - 1), SamplingParams(logprobs=0), [])
        self.scheduler.add(Sequence(canary))

    def plan(self) -> StepPlan | None:
        if self.scheduler is None:
            return None
        if self.recovery.state == "ready" and self._scheduled != self._isolation.cohort:
            self._change_cohort(self.scheduler)
        self.scheduler.token_budget = self._budget.tokens
        return self.scheduler.plan()

    def commit(self, result: StepResult, now: float) -> None:
        """Take the result of the oldest step in flight, or raise `CanaryError`. A late one is dropped."""
        if self.scheduler is None or result.epoch != self.epoch:
            return
        chunks = self.scheduler.in_flight[0]
        if self.recovery.state != "ready":
            self._judge_canary(self.scheduler.commit(result), now)
            return
        self._committing = [(chunk.lease.sequence, chunk.lease.sequence.next_position) for chunk in chunks]
        outputs = self.scheduler.commit(result)
        self._outputs += outputs
        self._committing = []
        self.recovery.step_committed(now)
        if self._isolation.has_suspects:
            for lease, start, size, _ in chunks:
                self._isolation.record_progress(lease.sequence.id, start + size)
        for output in outputs:
            if output.finish_reason or output.error:
                self.abort(output.id)
            elif output.position + len(output.tokens) == self.max_model_len:
                self._check_fit(self.sequences[output.id])

    def end_epoch(self, now: float) -> None:
        """Void the steps in flight, and note who was in them."""
        steps = [] if self.scheduler is None else self.scheduler.in_flight
        self._involved |= {c.lease.sequence.id: c.start + c.size for step in steps for c in step}
        self._failed_tokens = max((sum(chunk.size for chunk in step) for step in steps), default=0)
        if self._involved.pop(_CANARY, None) is not None:
            self._isolation.excuse_lone_failures()
        self.recovery.epoch_ended(now, idle=not steps and not self._involved)
        self.scheduler = None

    def salvage(self) -> None:
        """Drop whatever an exception may have left half changed. The epoch must end next.

        What is kept of a sequence is its request and the tokens that have gone into outputs. Any sequence that the
        scheduler had may be the cause, running or not, so all are suspects.
        """
        scheduler, self.scheduler = self.scheduler, None
        positions, self._committing = dict(self._committing), []
        for output in self._outputs:
            if output.is_last:
                self.abort(output.id)
        for request_id, sequence in self.sequences.items():
            self.sequences[request_id] = _rewound(sequence, positions.get(sequence, sequence.next_position))
            if scheduler is not None and (self._scheduled is None or request_id in self._scheduled):
                lease = scheduler.running.get(request_id)
                self._involved[request_id] = max(len(sequence.tokens), lease.planned if lease else 0)
        if scheduler is not None and self.recovery.state != "ready":
            self._involved[_CANARY] = 0

    def suspend(self, now: float) -> None:
        """End the epoch with nothing wrong, to form a larger group."""
        self.recovery.pause(now)
        self.scheduler = None

    def diagnose(self, faults: list[Fault], now: float) -> Remedy:
        """Decide, from all that the ranks reported after `end_epoch`, what to do about it."""
        cause = root_cause(faults)
        explained = cause.kind == "out_of_memory" and self._failed_tokens > 1 and bool(self._involved)
        if explained:
            self._budget.shrink(self._failed_tokens, now)
        elif cause.kind != "digest":
            explained = self._isolation.record_failure(self._involved, cause)
            for request_id in self._involved.keys() - self.sequences.keys():
                self._isolation.forget(request_id)
        remedy = self.recovery.choose_remedy(faults, self.epoch, now, isolating=explained, requests=len(self._involved))
        self._involved = {}
        self.tick(now)
        return remedy

    def tick(self, now: float) -> None:
        """Let time pass."""
        self.recovery.check_deadline(now)
        if self.recovery.state == "unhealthy":
            for request_id in list(self.sequences):
                # One that may be the cause must not go on to break another replica.
                likely_cause = self._isolation.keeps_failing_alone(request_id)
                self._refuse(request_id, "failed" if likely_cause else "unavailable", self._outage())
        elif self.scheduler is not None:
            if not self.scheduler.in_flight:
                self.recovery.seen_idle(now)
            if self.recovery.has_sustained:
                self._budget.regrow(now)

    def _judge_canary(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            if output.error is not None:
                self._isolation.excuse_lone_failures()
                raise CanaryError("the model gives logits that are not finite even for a test request")
            if output.is_last:
                if self._isolation.accused is not None:
                    self._blame(*self._isolation.accused)
                self.recovery.canary_passed(now)

    def _blame(self, request_id: str, cause: Fault) -> None:
        self._refuse(request_id, "failed", f"this request failed each time that it ran alone ({cause})")
        self.recovery.failure_explained(cause)
        if cause.kind == "out_of_memory":
            self._budget.restore()  # It was never the size of the steps.

    def _change_cohort(self, scheduler: Scheduler) -> None:
        cohort, scheduled = self._isolation.cohort, self._scheduled or set()
        if cohort is not None:
            for request_id in sorted(scheduled - cohort):  # A set's order differs from run to run.
                scheduler.remove(request_id)
            self._scheduled = scheduled = scheduled & cohort
            if scheduler.in_flight:
                return  # A failure must not be shared between two cohorts.
        for request_id, sequence in self.sequences.items():
            if request_id not in scheduled and (cohort is None or request_id in cohort):
                scheduler.add(sequence)
        self._scheduled = None if cohort is None else set(cohort)

    def _check_fit(self, sequence: Sequence) -> bool:
        """A sequence runs while its next token fits: a chat asks for the whole context, and seldom uses it."""
        if min(sequence.end, len(sequence.tokens) + 1) <= self.max_model_len:
            return True
        limit = f"this request needs {sequence.end} tokens, but the model's context is now {self.max_model_len}"
        self._refuse(sequence.id, "too_long", f"{limit}: shorten the prompt or lower max_tokens")
        return False

    def _refuse(self, request_id: str, kind: ErrorKind, message: str) -> None:
        self._outputs.append(self.sequences[request_id].refuse(RequestError(kind, message)))
        self.abort(request_id)

    def _outage(self) -> str:
        cause = self.recovery.incidents[-1].cause if self.recovery.incidents else "its ranks did not regroup in time"
        return f"the model is unavailable ({cause})"


def _rewound(sequence: Sequence, position: int) -> Sequence:
    """Return a new sequence whose next output is at `position`."""
    request = sequence.request
    tokens = sequence.tokens[: max(position, len(request.tokens))]
    fresh = Sequence(replace(request, tokens=tokens, score_from=position if position < len(tokens) else None))
    fresh.cached_tokens = sequence.cached_tokens
    return fresh


def describe_overload(waiting: int, limit: int) -> str:
    return f"{waiting} sequences would be waiting, over the limit of {limit} (--max-waiting-seqs): try again shortly"
