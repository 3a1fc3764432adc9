"""Two ways to run requests: on a group of rank processes, or on one runner in this process."""

from dataclasses import replace

from lockstep.cluster.controller.local import Generation, LocalGroup
from lockstep.cluster.engine.config import EngineConfig, EpochConfig
from lockstep.cluster.engine.epoch import Epoch
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.protocol.request import Request
from lockstep.workers.loading.hub import pin
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.rank.runner import Runner
from lockstep.workers.watch import Watch
from tests.workers import unchecked


def worker_config(model, **options):
    return WorkerConfig(pin(str(model)), **{"max_model_len": 128, "dtype": "float32", "max_num_seqs": 8} | options)


def group_of(size, worker, check_kernels=False, **options):
    """Unless they are checked, a wrong kernel is not replaced by its definition, and so shows in the results."""
    if not check_kernels and worker.runner_cls.startswith("lockstep."):
        worker = replace(worker, runner_cls=unchecked.NAME)
    return LocalGroup(GroupConfig(worker, size, **{"threads_per_rank": 1} | options))


def request(name, prompt, max_tokens, *, salt="", score_from=None, **sampling):
    return Request(name, prompt, len(prompt), max_tokens, SamplingParams(**sampling), [], salt, score_from)


def scheduler_for(runner, num_blocks, **engine_options):
    context = runner.context
    offered = EpochConfig(num_blocks, context.spec.cache.kinds, context.rope_switch, states=context.spec.cache.states)
    return Epoch(EngineConfig.matching(context.config, **engine_options), 0, offered).scheduler


class LoneRank:
    """The real scheduler and a runner, with nothing between them, so that a test can reach into either."""

    def __init__(self, worker, threads=1, num_blocks=128):
        self.runner = Runner(worker, Placement(threads=threads), Watch())
        self.runner.backend.join(None, num_blocks + 1)
        self.scheduler = scheduler_for(self.runner, num_blocks)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.runner.backend.close()

    def submit(self, requests):
        for each in requests:
            self.scheduler.add(Sequence(each))

    def run(self, plan):
        return self.scheduler.commit(self.runner.finish(self.runner.launch(plan)))

    def generate(self, requests):
        self.submit(requests)
        generations = {each.id: Generation() for each in requests}
        while (plan := self.scheduler.plan()) is not None:
            for output in self.run(plan):
                generations[output.id].add(output)
        return list(generations.values())
