"""An engine on one simulated rank, stepped by hand."""

from collections import defaultdict, deque

from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.engine import Engine
from lockstep.cluster.protocol.faults import Fault
from lockstep.cluster.protocol.request import Request
from lockstep.workers.protocol.cache_kinds import PagedKv
from lockstep.workers.protocol.sampling import SamplingParams
from tests.simulator.model import RECURRENT, fault_free
from tests.simulator.rank import Rank


def request(number, prompt=6, max_tokens=4, stop=(), temperature=1, **others):
    """Its id is `number` as text, and its seed is `number`. A prompt given as a length is shared with no other."""
    tokens = [100 * number + offset for offset in range(prompt)] if isinstance(prompt, int) else list(prompt)
    sampling = SamplingParams(temperature, seed=number, logprobs=0)
    return Request(str(number), tokens, len(tokens), max_tokens, sampling, list(stop), **others)


class Rig:
    def __init__(self, num_blocks=64, poisons=None, windows=(None,), states=None, offered=(), **settings):
        """`offered` has further fields of `EpochConfig`."""
        self._offered = dict(offered)
        self.config = EngineConfig(**{"max_model_len": 64, "block_size": 4, "max_num_seqs": 8} | settings)
        self.engine = Engine(self.config)
        self.now = 0.0
        self.outputs = defaultdict(list)
        self.steps = []
        """Every step planned since the last canary: for each id, the positions that it computes."""
        self._num_blocks, self._poisons, self._windows = (
            num_blocks,
            poisons or {},
            windows + (RECURRENT,) * bool(states),
        )
        self._kinds, self._states = tuple(map(PagedKv, windows)), states
        self.regroup()

    @property
    def scheduler(self):
        return self.engine._epoch.scheduler

    @property
    def pool(self):
        return self.scheduler.cache.pool

    @property
    def state(self):
        return self.engine.state

    def add(self, *requests):
        self.engine.add(list(requests))
        self.pump()

    def abort(self, number):
        self.engine.abort(str(number))
        self.pump()

    def pump(self):
        for plan in self.engine.commands():
            self._id_in_slot.update((a.slot, str(a.sampling.seed)) for a in plan.admissions)
            chunks = zip(plan.slots.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True)
            self.steps.append({self._id_in_slot[slot]: range(start, start + count) for slot, start, count in chunks})
            self.in_flight.append(plan)
        for output in self.engine.take_outputs():
            self.outputs[output.id].append(output)

    @property
    def next_step(self):
        return self.steps[-len(self.in_flight)]

    def step(self, count=1):
        for _ in range(count):
            self.engine.commit(self.rank.run(self.in_flight.popleft()), self.now)
            self.pump()

    def run(self, breaks=lambda step: None):
        """Step until idle. A step for which `breaks` gives faults fails, and the group forms again."""
        remedies = []
        for _ in range(5000):
            if not self.in_flight:
                return remedies
            if faults := breaks(self.next_step):
                remedies.append(self.fail(*faults))
                self.regroup()
            else:
                self.step()
        raise AssertionError("the engine never fell idle")

    def wait(self, duration_s):
        self.now += duration_s
        self.engine.tick(self.now)
        self.pump()

    def fail(self, *faults):
        self.engine.end_epoch(self.now)
        while self.in_flight:
            self.rank.tear(self.in_flight.popleft())
        remedy = self.engine.diagnose(list(faults) or [Fault("died", "it was killed", 0)], self.now)
        self.pump()
        return remedy

    def begin_epoch(self, num_blocks=None, kept=False):
        self._num_blocks = num_blocks or self._num_blocks
        rank = Rank(self.config, self._num_blocks, self._poisons, self._windows, states=self._states)
        if kept:
            rank.inherit(self.rank)
        self.rank = rank
        self.in_flight, self._id_in_slot = deque(), {}
        self.engine.next_epoch()
        offered = EpochConfig(self._num_blocks, self._kinds, states=self._states, cache_kept=kept, **self._offered)
        self.engine.begin_epoch(offered)
        self.pump()

    def regroup(self, num_blocks=None, kept=False):
        self.begin_epoch(num_blocks, kept)
        while self.state != "ready":
            self.step()
        del self.steps[: len(self.steps) - len(self.in_flight)]

    def run_alone(self, each):
        """Return how many tokens came from the prefix cache."""
        self.add(each)
        self.run()
        self.assert_answered(each)
        return self.outputs[each.id][-1].cached_tokens

    def tokens(self, number):
        return [token for output in self.outputs[str(number)] for token in output.tokens]

    def error(self, number):
        outputs = self.outputs[str(number)]
        return outputs[-1].error if outputs else None

    def assert_answered(self, *requests):
        for each in requests:
            outputs, expected = self.outputs[each.id], fault_free(each, self._windows)
            assert [output.is_last for output in outputs] == [False] * (len(outputs) - 1) + [True]
            assert (outputs[-1].error, outputs[-1].finish_reason) == (None, expected.finish_reason)
            assert self.tokens(each.id) == expected.tokens
            assert [logprobs for output in outputs for logprobs in output.logprobs] == expected.logprobs
