"""Planning several steps ahead while a few streams only decode.

A CPU rank shares its core with the controller, and its peers wait whenever it does. A rank that has plans in hand sends
its results together, so the controller wakes once for all of them.
"""

from collections.abc import Callable

from lockstep.cluster.engine.config import BurstLimits
from lockstep.cluster.engine.plugin import SchedulerPlugin
from lockstep.cluster.engine.running import Chunk, RunningSequence
from lockstep.workers.protocol.steps import StepPlan

MOST_EXTRA_STEPS = 7


class Bursts(SchedulerPlugin):
    def __init__(self, usual_steps: int, limits: BurstLimits, decode_s: Callable[[], float]) -> None:
        self._usual_steps, self._limits, self._decode_s = usual_steps, limits, decode_s
        self._streams: list[RunningSequence] = []
        """Those of the newest plan, if it had nothing but plain decodes."""

    def allows_step(self, running: dict[str, RunningSequence], steps_in_flight: int) -> bool:
        if steps_in_flight < self._usual_steps:
            return True
        if not self._streams or self._streams != list(running.values()) or not (decode_s := self._decode_s()):
            return False
        generated = min(len(each.sequence.tokens) - each.sequence.request.prompt_len for each in self._streams)
        extra = min(generated // self._limits.tokens_a_step, self._limits.longest_s // decode_s)
        return steps_in_flight < self._usual_steps + extra

    def on_plan(self, plan: StepPlan, chunks: list[Chunk]) -> None:
        plain = (
            len(chunks) <= self._limits.max_sequences
            and not plan.masked
            and all(each.size == each.samples for each in chunks)
        )
        self._streams = [each.running for each in chunks] if plain else []
