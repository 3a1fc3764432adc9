"""Pipeline stages as threads of this process, which meet and link up as a group's processes do."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

from lockstep.cluster.controller.local import Generation
from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.epoch import Epoch
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.rendezvous import Rendezvous
from lockstep.workers.protocol.messages import Host, Hosting, Placement
from lockstep.workers.protocol.parallel import ParallelLayout
from lockstep.workers.protocol.steps import merge_results
from lockstep.workers.rank.runner import Runner
from lockstep.workers.watch import Watch


class _DirectLink:
    hello = SimpleNamespace(node_id="here")

    def __init__(self, runner):
        self._peers = runner.peers

    async def call(self, command, _):
        return Hosting(self._peers.host(command) if isinstance(command, Host) else self._peers.host_link(command))


class ThreadStages:
    """The scheduler plans as far ahead as it may, and then the oldest step runs."""

    def __init__(self, stage_layers, tensor_size, worker, num_blocks=128, **engine_options):
        worker = replace(worker, stage_layers=list(stage_layers), collective_timeout_s=60)
        self._layout = layout = ParallelLayout(tensor_size, len(stage_layers))
        places = map(layout.coordinates, range(layout.size))
        self.runners = [Runner(worker, Placement(rank, tensor_size, threads=1, stage=s), Watch()) for s, rank in places]
        self._threads = ThreadPoolExecutor(layout.size)
        rendezvous = Rendezvous(GroupConfig(worker, layout.size), layout, list(map(_DirectLink, self.runners)))
        joins = asyncio.run(rendezvous.open(0, num_blocks + 1))
        list(self._threads.map(lambda runner, join: runner.peers.connect(join), self.runners, joins))
        for runner in self.runners:
            runner.backend.join(runner.peers.collective, num_blocks + 1)
        context, cache = self.runners[0].context, self.runners[0].context.spec.cache
        offered = EpochConfig(num_blocks, cache.kinds, context.rope_switch, layout, cache.states)
        self.scheduler = Epoch(EngineConfig.matching(worker, **engine_options), 0, offered).scheduler
        self.drafts, self.most_in_flight = [], 0
        """Each draft, with the tokens that it followed and how many of its own were accepted."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._threads.shutdown()
        for runner in self.runners:
            runner.backend.leave()
            runner.peers.close()
            runner.backend.close()

    def generate(self, requests):
        generations = {each.id: Generation() for each in requests}
        for each in requests:
            self.scheduler.add(Sequence(each))
        while self.scheduler.plan() is not None or self._commit_oldest(generations):
            self.most_in_flight = max(self.most_in_flight, len(self.scheduler.in_flight))
        return list(generations.values())

    def _commit_oldest(self, generations):
        if not self.scheduler.in_flight:
            return False
        plan, chunks = self.scheduler.in_flight[0]
        running = [self._threads.submit(self._run, runner, plan) for runner in self.runners]
        errors = [error for each in running if (error := each.exception())]
        if errors:
            raise min(errors, key=lambda error: type(error).__name__ == "AbortedError")
        results = [each.result() for each in running]
        first, *others = (results[rank] for rank in self._layout.sampling_ranks)
        assert all((other.tokens, other.next_drafts) == (first.tokens, first.next_drafts) for other in others)
        for index, tokens in (plan.drafts or {}).items():
            self.drafts.append((list(chunks[index].running.sequence.tokens), tokens, len(first.tokens[index]) - 1))
        for output in self.scheduler.commit(merge_results(first, results)):
            generations[output.id].add(output)
        return True

    def _run(self, runner, plan):
        try:
            return runner.finish(runner.launch(plan))
        except Exception:
            for each in self.runners:
                each.context.watch.set_aborted(True)
            raise
