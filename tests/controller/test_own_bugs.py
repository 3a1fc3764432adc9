"""An exception in the controller is the controller's fault, and streams survive it."""

import asyncio
import itertools
import os
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from lockstep.cluster.controller.controller import Controller
from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.controller.meter import GroupMeter
from lockstep.cluster.controller.outbox import Outbox
from lockstep.cluster.controller.server import ControllerServer
from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.engine.engine import Engine
from lockstep.cluster.engine.plan_writer import PlanWriter
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.cluster.group.worker_group import WorkerGroup
from lockstep.cluster.protocol.messages import GroupRecord
from lockstep.cluster.router.router import Router, RouterConfig
from lockstep.deploy.runtime.embedded import FixedDirectory
from tests.controller.test_faults import outcomes, pids
from tests.router.test_router import until


@pytest.fixture(scope="module")
def group(worker):
    with LocalGroup(GroupConfig(worker, size=2)) as group:
        yield group


def plant(monkeypatch, owner, name, at_call):
    """Make one call raise, after it has had its effect."""
    method, calls = getattr(owner, name), itertools.count(1)

    def planted(*arguments, **options):
        result = method(*arguments, **options)
        if next(calls) == at_call:
            raise ZeroDivisionError("a planted bug")
        return result

    monkeypatch.setattr(owner, name, planted)


@pytest.mark.parametrize(
    ("owner", "name", "at_call"),
    [
        (Sequence, "accept", 2),
        (Sequence, "accept", 11),
        (Engine, "commit", 5),
        (Engine, "abort", 1),
        (PlanWriter, "write", 6),
        (Engine, "add", 1),
        (Engine, "_check_fit", 2),
        (GroupMeter, "produced", 3),
    ],
)
def test_a_bug_is_reported_as_the_controllers_and_costs_no_rank_or_token(
    group, make_requests, monkeypatch, owner, name, at_call
):
    def requests():
        scored, *others = make_requests(1, 2, 3)
        return [replace(scored, score_from=1), *others]

    expected, before = outcomes(group.generate(requests())), group.status()
    plant(monkeypatch, owner, name, at_call)
    assert outcomes(group.generate(requests(), timeout_s=30)) == expected
    after = group.status()
    assert (after.epoch, pids(group)) == (before.epoch + 1, [rank.pid for rank in before.ranks])
    assert after.incidents[-1].kind == "controller"
    assert after.incidents[-1].cause == "the controller has a bug (ZeroDivisionError: a planted bug)"
    monkeypatch.undo()
    group._controller.engine._recovery._failures_in_a_row = 0  # Or the cases would add up to an outage.


def test_a_request_that_meets_the_bug_each_time_fails_alone(group, make_requests, monkeypatch):
    expected, before, accept = outcomes(group.generate(make_requests(1, 2))), pids(group), Sequence.accept

    def planted(sequence, tokens, logprobs):
        if sequence.request.sampling.seed == 13 and len(sequence.tokens) == 15:
            raise ZeroDivisionError("a planted bug")
        return accept(sequence, tokens, logprobs)

    monkeypatch.setattr(Sequence, "accept", planted)
    first, bad, last = group.generate(make_requests(1, 13, 2), timeout_s=30)
    assert (outcomes([first, last]), pids(group)) == (expected, before)
    assert (bad.error.kind, len(bad.tokens)) == ("failed", 3)
    assert "the controller has a bug" in bad.error.message


@asynccontextmanager
async def served(worker):
    """Yield a controller with one rank, its server, and a router that is connected to it."""
    controller = Controller(EngineConfig.matching(worker), GroupConfig(worker), ProcessLauncher())
    server = ControllerServer(controller)
    record = GroupRecord(controller.id, await server.start("127.0.0.1"), "weights", "", "local", os.getpid(), 0.0)
    router = Router(RouterConfig("weights", worker.max_model_len), FixedDirectory([record]))
    try:
        async with asyncio.timeout(120):
            await controller.start()
            router.start()
            await until(lambda: router.ready)
            yield controller, server, router
    finally:
        router.stop()
        await controller.stop()


def test_a_bug_before_the_engine_or_behind_it_leaves_no_gap_in_a_stream(worker, make_requests, monkeypatch):
    async def generate(router):
        stream, tokens = router.open(make_requests(1)), []
        while outputs := await stream.read():
            tokens += [token for output in outputs for token in output.tokens]
        return tokens

    async def test():
        plant(monkeypatch, WorkerGroup, "_collect", 35)
        async with served(worker) as (controller, _, router):
            expected, pid = await generate(router), controller.status().ranks[0].pid
            assert await generate(router) == expected
            plant(monkeypatch, Outbox, "_take_held", 5)
            assert await generate(router) == expected
            assert len(router.describe()["ingress"]["incidents"]) == 1, "the bug was met, and closed the channel"
            assert controller.status().ranks[0].pid == pid
            assert [incident.kind for incident in controller.status().incidents] == ["controller"]

    asyncio.run(test())
