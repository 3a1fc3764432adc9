"""Two ranks, of which one is killed while they generate."""

import os
import signal
import time
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_check.engine import FLOAT16_TOLERANCE
from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.small_model import SmallModel
from lockstep.cluster.controller.local import Generation, LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.process_launcher import ProcessLauncher

_TOKENS_BEFORE_THE_KILL = 2


def checks(setting: Setting) -> Iterator[Check]:
    model = SmallModel(setting)

    def kill(deterministic: bool) -> Figures:
        config = GroupConfig(model.worker(deterministic=deterministic), size=2)
        return kill_and_regroup(setting, model, config, FLOAT16_TOLERANCE)

    yield Check("two ranks, a kill and a regroup", partial(kill, deterministic=False))
    if setting.device == "cuda":  # Gloo's order of sums is fixed either way.
        yield Check("two ranks, a kill and the same bits", partial(kill, deterministic=True))


def _launcher(setting: Setting, size: int) -> ProcessLauncher:
    if setting.device == "cpu" or torch.cuda.device_count() >= size:
        return ProcessLauncher()
    # NCCL refuses two ranks on one GPU of one host. Told that each has a host of its own, it uses sockets.
    sockets = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return ProcessLauncher([0] * size, [sockets | {"NCCL_HOSTID": f"seat-{seat}"} for seat in range(size)])


def kill_and_regroup(setting: Setting, model: SmallModel, config: GroupConfig, tolerance: float) -> Figures:
    requests = model.requests("interrupted")
    generations = {request.id: Generation() for request in requests}
    with LocalGroup(config, _launcher(setting, config.size), enable_prefix_caching=False) as group:
        undisturbed = group.generate(model.requests("undisturbed")) if config.worker.deterministic else None
        survivor, *_, victim = (rank.pid for rank in group.status().ranks)
        killed, heard_at, pause_s = False, time.monotonic(), 0.0
        for output in group.stream(requests):
            generations[output.id].add(output)
            if killed:
                pause_s = max(pause_s, time.monotonic() - heard_at)
            elif len(generations[output.id].tokens) >= _TOKENS_BEFORE_THE_KILL:
                os.kill(victim, signal.SIGKILL)
                killed = True
            heard_at = time.monotonic()
        status = group.status()
    assert status.recoveries == 1, f"there were {status.recoveries} recoveries: {status.incidents}"
    assert survivor in [rank.pid for rank in status.ranks], f"the survivor was replaced: {status.incidents}"
    resumed = list(generations.values())
    if undisturbed is not None:
        same = [before.logprobs == after.logprobs for before, after in zip(undisturbed, resumed, strict=True)]
        assert all(same), f"the kill changed logprobs in {same.count(False)} streams"
    return {"collective": status.collective, "pause_s": pause_s} | model.judge(requests, resumed, tolerance)
