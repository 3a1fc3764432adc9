"""The CPU time of the real engine, wire format and runner, with every seat taken and requests coming and going."""

import itertools
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.control_plane.device import SimulatedRunner
from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.engine import Engine
from lockstep.cluster.garbage import calm_collector
from lockstep.cluster.protocol.request import Request
from lockstep.workers.loading.hub import pin
from lockstep.workers.protocol import wire
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import StepPlan
from lockstep.workers.watch import Watch

POSITIONS = 8192


@dataclass(frozen=True)
class Load:
    running: int = 256
    waiting: int = 256
    prompt_tokens: int = 256
    output_tokens: int = 256
    """On average."""
    blocks: int = 65_536

    def scaled(self) -> dict[str, "Load"]:
        return {
            "base": self,
            "10x the queue": replace(self, waiting=10 * self.waiting),
            "10x the cache": replace(self, blocks=10 * self.blocks),
            "10x the prompt": replace(self, prompt_tokens=10 * self.prompt_tokens),
        }


class Cost(NamedTuple):
    """Means, in microseconds."""

    engine_a_step: float
    """Planning and committing."""
    host_a_step: float
    """The same, with both directions of the wire and one rank's digest and bookkeeping."""
    host_a_token: float
    """For each token computed, of prompts and outputs."""
    host_a_decode: float
    """For each token of the steps that have no prompt in them."""


class Rig:
    def __init__(self, model: Path, load: Load) -> None:
        worker = WorkerConfig(
            pin(str(model)), POSITIONS, load_format="dummy", max_num_seqs=load.running, max_num_batched_tokens=8192
        )
        self._load, self._ids, self._random = load, itertools.count(), np.random.default_rng(0)
        self._runner = SimulatedRunner(worker, Placement(), Watch())
        self._engine = Engine(EngineConfig.matching(worker))
        self._engine.next_epoch()
        self._engine.begin_epoch(EpochConfig(load.blocks))
        self._samples: list[tuple[float, float, int, bool]] = []
        self.run(load.output_tokens + load.running * load.prompt_tokens // worker.max_num_batched_tokens)
        self._samples.clear()

    def run(self, steps: int) -> None:
        engine, clock = self._engine, time.thread_time
        for _ in range(steps):
            stats = engine.stats()
            for _ in range(self._load.running + self._load.waiting - stats.running - stats.waiting):
                engine.add([self._request()])
            began = clock()
            plan = next(engine.commands())
            planned = clock()
            assert isinstance(plan, StepPlan)
            result = _over_the_wire(self._runner.finish(self._runner.launch(_over_the_wire(plan))))
            executed = clock()
            engine.commit(result, 0.0)
            engine.take_outputs()
            engine.take_starts()
            ended, tokens = clock(), int(plan.counts.sum())
            self._samples.append((planned - began + ended - executed, ended - began, tokens, tokens == len(plan.slots)))

    def cost(self) -> Cost:
        engine_s, host_s, tokens, _ = zip(*self._samples, strict=True)
        decodes = [seconds / count for _, seconds, count, only_decodes in self._samples if only_decodes]
        means = statistics.mean(engine_s), statistics.mean(host_s), sum(host_s) / sum(tokens), statistics.mean(decodes)
        return Cost(*(1e6 * seconds for seconds in means))

    def _request(self) -> Request:
        load, number = self._load, next(self._ids)
        prompt = self._random.integers(30_000, size=load.prompt_tokens).tolist()
        max_tokens = int(self._random.integers(1, 2 * load.output_tokens))
        return Request(str(number), prompt, len(prompt), max_tokens, SamplingParams(seed=number), [])


def measure(model: Path, load: Load, steps: int) -> dict[str, Cost]:
    """The loads take turns, so that a machine whose speed drifts favours none."""
    rigs = {name: Rig(model, each) for name, each in load.scaled().items()}
    calm_collector()
    for _ in range(10):
        for rig in rigs.values():
            rig.run(steps // 10)
    return {name: rig.cost() for name, rig in rigs.items()}


def _over_the_wire(message: object) -> Any:
    return wire.decode(wire.encode(message)[wire.HEADER.size :])
