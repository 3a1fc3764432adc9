from math import ceil, log2

import pytest

from lockstep.cluster.engine.recovery.isolation import Isolation
from lockstep.cluster.protocol.faults import Fault
from tests.engine.rig import Rig, request

DEVICE = Fault("device", "CUDA error", 1)


def poison(number, position, *faults):
    return lambda step: faults if position in step.get(str(number), ()) else None


@pytest.mark.parametrize(("kind", "lone_failures"), [("raised", 2), ("died", 3), ("frozen", 3)])
@pytest.mark.parametrize("position", [2, 9])
@pytest.mark.parametrize(("batch", "bad"), [(1, 1), (2, 1), (2, 2), (7, 4), (32, 1), (32, 32)])
def test_a_poison_request_fails_alone_within_the_bound(kind, lone_failures, position, batch, bad):
    rig = Rig(num_blocks=256, max_num_seqs=32)
    requests = [request(number, max_tokens=8) for number in range(1, batch + 1)]
    rig.add(*requests)
    remedies = rig.run(poison(bad, position, Fault(kind, "boom", 0)))
    assert lone_failures <= len(remedies) <= ceil(log2(batch)) + 1 + lone_failures
    assert rig.error(bad).kind == "failed" and "rank 0: boom" in rig.error(bad).message
    rig.assert_answered(*(each for each in requests if each.id != str(bad)))
    assert not any(remedy.wait_s for remedy in remedies)


def test_many_poison_requests_do_not_bring_the_group_down():
    rig = Rig(max_num_seqs=2)
    rig.add(*(request(number) for number in range(1, 22)))
    rig.run(lambda step: [Fault("died", "boom", 0)] if step.keys() - {"21"} else None)
    assert {rig.error(number).kind for number in range(1, 21)} == {"failed"}
    rig.assert_answered(request(21))


def test_a_first_failure_restricts_nobody():
    rig = Rig()
    rig.add(request(1), request(2))
    rig.fail()
    rig.regroup()
    assert rig.next_step.keys() == {"1", "2"}


def test_the_part_of_a_cohort_that_was_not_in_the_failed_step_stays_apart():
    isolation, cohorts = Isolation(), []
    for involved in ("abcdefgh", "abcdefgh", "ab"):
        isolation.record_failure(dict.fromkeys(involved, 6), Fault("died", "boom", 0))
    while (cohort := isolation.cohort) is not None:
        cohorts.append("".join(sorted(cohort)))
        for request_id in cohort:
            isolation.record_progress(request_id, 6)
    assert cohorts == ["a", "b", "cd", "efgh"]


def test_a_lone_request_that_gets_on_between_failures_is_never_blamed():
    rig, lone = Rig(), request(1, max_tokens=40)
    rig.add(lone)
    for _ in range(6):
        rig.step(3)
        rig.fail(Fault("raised", "boom", 0))
        rig.regroup()
    rig.run()
    rig.assert_answered(lone)


def test_a_request_is_not_blamed_if_the_canary_fails_too():
    rig, raised = Rig(), Fault("raised", "boom", 0)
    rig.add(request(1))
    rig.fail(raised)
    rig.regroup()
    rig.fail(raised)
    rig.begin_epoch()
    assert rig.fail(raised).replace_ranks == {0}
    rig.regroup()
    rig.run()
    rig.assert_answered(request(1))


def test_the_error_names_the_requests_own_failure_and_not_a_later_one():
    rig = Rig()
    rig.add(request(1))
    rig.fail(Fault("raised", "boom", 0))
    rig.regroup()
    rig.fail(Fault("raised", "boom", 0))
    rig.fail(Fault("died", "a replacement died", 1))
    rig.regroup()
    assert "boom" in rig.error(1).message


def test_digest_mismatches_are_held_against_no_request():
    rig = Rig()
    rig.add(request(1))
    for _ in range(5):
        rig.fail(Fault("digest", "the tables differ", 0))
        rig.regroup()
    rig.run()
    rig.assert_answered(request(1))


def test_aborting_the_isolated_request_lets_the_others_go_on():
    rig = Rig()
    rig.add(request(1), request(2))
    for _ in range(2):
        rig.fail()
        rig.regroup()
    assert rig.next_step.keys() == {"1"}
    rig.abort(1)
    rig.run()
    rig.assert_answered(request(2))


def test_an_isolated_request_that_is_aborted_and_submitted_again_runs():
    rig = Rig()
    rig.add(request(1))
    for _ in range(2):
        rig.fail()
        rig.regroup()
    rig.engine.abort("1")
    rig.add(request(1))
    rig.run()
    rig.assert_answered(request(1))


@pytest.mark.parametrize("batch", [1, 8])
def test_a_flaky_device_is_replaced_then_retired_and_no_request_is_blamed(batch):
    rig, requests, remedies = Rig(), [request(number) for number in range(1, batch + 1)], []
    rig.add(*requests)
    while not any(remedy.retire_ranks for remedy in remedies):
        remedies.append(rig.fail(DEVICE, Fault("collective", "a peer has gone", 0)))
        rig.regroup()
    rig.run()
    rig.assert_answered(*requests)
    assert len(remedies) == 3 + log2(batch)
    assert all(remedy.replace_ranks == {1} for remedy in remedies)
    assert remedies[-1].retire_ranks == {1}


def test_a_request_that_breaks_the_next_device_too_is_blamed_and_costs_no_more():
    rig = Rig(num_blocks=256, max_num_seqs=32)
    rig.add(*(request(number) for number in range(1, 33)))
    remedies = rig.run(poison(5, 0, DEVICE))
    assert rig.error(5).kind == "failed"
    assert sum(len(remedy.retire_ranks) for remedy in remedies) == 1
    assert not rig.fail(DEVICE).retire_ranks


def test_requests_that_break_every_device_at_once_retire_none():
    rig = Rig()
    for number in range(1, 5):
        rig.add(request(number))
        remedies = rig.run(poison(number, 0, DEVICE, Fault("device", "CUDA error", 0)))
        assert rig.error(number).kind == "failed"
        assert not any(remedy.retire_ranks for remedy in remedies)


def test_in_an_outage_only_a_request_that_kept_failing_alone_is_kept_from_other_replicas():
    rig = Rig()
    rig.add(request(1), request(2), request(3))
    for _ in range(3):
        rig.fail()
        rig.regroup()
    rig.fail()
    rig.wait(rig.config.recovery_timeout_s + 1)
    assert [rig.error(number).kind for number in (1, 2, 3)] == ["failed", "unavailable", "unavailable"]
