"""The real controller over real rank processes, with faults planted in the runner."""

import logging
import os
import shutil
import signal
from dataclasses import replace

import psutil
import pytest

from lockstep.cluster.controller.controller import StartupError
from lockstep.cluster.controller.local import Generation, LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.workers.protocol.config import ModelSource
from tests import faulty_runner as cue
from tests.server import is_running, wait_for

INNOCENT = (1, 2)


@pytest.fixture(scope="module")
def group(worker, flags):
    with LocalGroup(GroupConfig(worker, size=2, step_timeout_s=1.5)) as group:
        yield group


@pytest.fixture(scope="module")
def expected(group, make_requests):
    return outcomes(group.generate(make_requests(*INNOCENT)))


def outcomes(generations):
    return [(g.tokens, g.logprobs, g.finish_reason, g.error) for g in generations]


def pids(group):
    return [rank.pid for rank in group.status().ranks]


def generate_through(group, requests, fault):
    generations = {request.id: Generation() for request in requests}
    for count, output in enumerate(group.stream(requests)):
        generations[output.id].add(output)
        if count == 4:
            fault()
    return list(generations.values())


@pytest.mark.parametrize("seed", [cue.RAISES, cue.RAISES_ON_RANK_1])
def test_a_request_that_makes_a_step_raise_fails_alone_and_no_rank_restarts(group, make_requests, expected, seed):
    before = pids(group)
    bad, *others = group.generate(make_requests(seed, *INNOCENT))
    assert bad.error.kind == "failed"
    assert "a planted bug" in bad.error.message
    assert outcomes(others) == expected
    assert pids(group) == before


@pytest.mark.parametrize("seed", [cue.KILLS, cue.HANGS])
def test_a_request_that_kills_or_hangs_a_rank_is_isolated_in_a_few_restarts(
    group, make_requests, expected, seed, caplog
):
    before = group.status()
    logging.getLogger("lockstep").addHandler(caplog.handler)
    bad, *others = group.generate(make_requests(seed, *INNOCENT))
    logging.getLogger("lockstep").removeHandler(caplog.handler)
    assert bad.error.kind == "failed"
    assert outcomes(others) == expected
    after = group.status()
    assert 3 <= after.epoch - before.epoch <= 6
    assert after.ranks[0].pid == before.ranks[0].pid
    assert not psutil.pid_exists(before.ranks[1].pid)
    assert after.incidents[-1].kind == ("died" if seed == cue.KILLS else "frozen")
    assert ("faulty_runner.py" in caplog.text) == (seed == cue.HANGS), "a stuck rank's stack is logged"


def test_logits_that_are_not_finite_fail_only_their_row(group, make_requests, expected):
    epoch = group.status().epoch
    bad, *others = group.generate(make_requests(cue.NOT_FINITE, *INNOCENT))
    assert (bad.error.kind, len(bad.tokens)) == ("failed", 2)
    assert outcomes(others) == expected
    assert group.status().epoch == epoch


def test_a_step_that_is_slow_but_advancing_is_not_taken_for_frozen(group, make_requests):
    epoch = group.status().epoch
    (slow,) = group.generate(make_requests(cue.SLOW, max_tokens=1))
    assert slow.finish_reason == "length"
    assert group.status().epoch == epoch


def test_a_sticky_device_error_replaces_the_process_and_blames_no_request(group, make_requests, expected, flags):
    before = pids(group)
    (flags / "sticky").touch()
    assert outcomes(group.generate(make_requests(*INNOCENT))) == expected
    after = pids(group)
    assert after[0] == before[0]
    assert after[1] != before[1]
    assert group.status().incidents[-1].kind != "frozen", "a rank that cannot leave is not waited for"


def test_running_out_of_memory_retries_with_smaller_steps(group, make_requests, expected):
    large, *others = group.generate(make_requests(cue.NEEDS_SMALL_STEPS, prompt_len=100) + make_requests(*INNOCENT))
    assert (large.error, len(large.tokens)) == (None, 24)
    assert outcomes(others) == expected
    assert group.status().incidents[-1].kind == "out_of_memory"


def test_an_outage_ends_in_errors_not_a_hang_and_the_group_comes_back(worker, make_requests, expected, flags):
    with LocalGroup(GroupConfig(worker, size=1), recovery_timeout_s=3) as group:
        (flags / "broken").touch()
        try:
            generations = group.generate(make_requests(*INNOCENT), timeout_s=60)
            assert {g.error.kind for g in generations} == {"unavailable"}
            assert "a planted outage" in generations[0].error.message
            assert group.status().state == "unhealthy"
        finally:
            (flags / "broken").unlink()
        wait_for(lambda: group.status().state == "ready", "the group")
        assert [g.tokens for g in group.generate(make_requests(*INNOCENT))] == [e[0] for e in expected]


def test_survivors_leave_a_gloo_collective_whose_peer_died_or_froze(worker, make_requests):
    with LocalGroup(GroupConfig(worker, size=3, collective="gloo", step_timeout_s=3)) as group:
        expected = outcomes(group.generate(make_requests(*INNOCENT)))
        survivor = pids(group)[1]
        for rank, number in [(0, signal.SIGKILL), (2, signal.SIGSTOP)]:
            victim = psutil.Process(pids(group)[rank])
            generations = generate_through(group, make_requests(*INNOCENT), lambda: os.kill(victim.pid, number))  # noqa: B023
            assert outcomes(generations) == expected
            assert not is_running(victim)
        assert (pids(group)[1], group.status().recoveries) == (survivor, 2)


def test_a_model_that_cannot_load_is_refused_at_once_with_the_cause(worker, tmp_path):
    shutil.copy(f"{worker.model.name}/config.json", tmp_path)
    with pytest.raises(StartupError, match=r"model\.safetensors is missing"):
        LocalGroup(GroupConfig(replace(worker, model=ModelSource(str(tmp_path))), size=2)).__enter__()
