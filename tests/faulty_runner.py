"""A runner that misbehaves on cue, for `--runner-cls`. The cue is a request's seed."""

import os
import signal
import time
from pathlib import Path

from lockstep.workers.batch import NON_FINITE, Batch
from lockstep.workers.errors import DeviceError, ModelError
from tests.workers.unchecked import UncheckedRunner

NAME = "tests.faulty_runner:FaultyRunner"

RAISES, RAISES_ON_RANK_1, KILLS, HANGS, NOT_FINITE, NEEDS_SMALL_STEPS, SLOW = range(666_000, 666_007)
"""Seeds. Each acts from the request's third new token on, but for the last two, which act throughout."""

FLAG_FOLDER = "FAULTY_RUNNER_FLAGS"
"""Names a folder. While it holds `broken` every step raises, and while it holds `unfit` rank 1 cannot load.

`sticky` makes one process's device fail for good, in steps and in leaving the epoch.
`tears` kills rank 1 in one decode step, once it has written nonsense to the cache.
`computed` grows by a byte for each token that rank 0 is given to compute.
"""


class FaultyRunner(UncheckedRunner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.context.placement.rank == 1 and FLAG_FOLDER in os.environ and flag("unfit").exists():
            raise ModelError("a planted bad node")
        self.admitted = {}

    def forward(self, plan):
        self.admitted.update((admission.slot, admission) for admission in plan.admissions)
        on_rank_1 = self.context.placement.rank == 1
        self.check_flags(on_rank_1)
        if FLAG_FOLDER in os.environ:
            self.count_or_tear(plan, on_rank_1)
        seeds = {self.admitted[slot].sampling.seed for slot in plan.slots}
        cues = set(self.cues(plan))
        if RAISES in cues or (RAISES_ON_RANK_1 in cues and on_rank_1):
            raise IndexError("a planted bug")
        if KILLS in cues and on_rank_1:
            os.kill(os.getpid(), signal.SIGKILL)
        if HANGS in cues and on_rank_1:
            time.sleep(3600)
        if NEEDS_SMALL_STEPS in seeds and plan.counts.sum() > 20:
            raise MemoryError
        if SLOW in seeds:
            for _ in range(25):
                time.sleep(0.1)
                self.context.watch.advance()
        return super().forward(plan)

    def sample(self, step, masks):
        step = super().sample(step, masks)
        for cue, slot in zip(self.cues(step.plan), step.plan.slots, strict=True):
            if cue == NOT_FINITE:
                step.samples.wait()["token"][step.rows["slot"] == slot] = NON_FINITE
        return step

    def cues(self, plan):
        for slot, end in zip(plan.slots, plan.starts + plan.counts, strict=True):
            admission = self.admitted[slot]
            yield admission.sampling.seed if end >= admission.prompt_len + 2 else None

    def count_or_tear(self, plan, on_rank_1):
        if not on_rank_1 and flag("computed").exists():
            with flag("computed").open("a") as file:
                file.write("." * int(plan.counts.sum()))
        if on_rank_1 and flag("tears").exists() and plan.starts[0] == self.admitted[plan.slots[0]].prompt_len + 5:
            flag("tears").unlink()
            self.backend.edit_tables(plan.table_edits)
            self.backend.tokens[plan.slots, plan.starts] += 1
            # Alone, it runs every layer on the wrong tokens and on half of each sum.
            self.backend.join(None, self.backend.ops.blocks.words.shape[2])
            self.backend.forward(Batch.of(plan.slots, plan.starts, plan.counts))
            os.kill(os.getpid(), signal.SIGKILL)

    def check_flags(self, on_rank_1):
        if FLAG_FOLDER in os.environ:
            if flag("broken").exists():
                raise RuntimeError("a planted outage")
            if on_rank_1 and flag("sticky").exists():
                flag("sticky").unlink()
                self.forward = self.backend.leave = fail_for_good
                fail_for_good()


def flag(name):
    return Path(os.environ[FLAG_FOLDER]) / name


def fail_for_good(*_):
    raise DeviceError("a planted sticky error")
