from dataclasses import replace

import pytest

from lockstep.cluster.engine.engine import CanaryError
from lockstep.cluster.engine.recovery.health import MAX_FAILURES_IN_A_ROW, SUSTAINED_S, UNHEALTHY_RETRY_S, Recovery
from lockstep.cluster.engine.recovery.step_budget import FIRST_PATIENCE_S, StepBudget
from lockstep.cluster.protocol.faults import Fault
from tests.engine.rig import Rig, request
from tests.simulator.model import Poison, fault_free

DIGEST = Fault("digest", "the tables differ", 0)
OUT_OF_MEMORY = Fault("out_of_memory", "no memory", 0)


def backing_off():
    """Return a rig that has failed four times in a row, with one long request in flight."""
    rig = Rig()
    rig.add(request(1, max_tokens=50))
    for _ in range(4):
        rig.fail(DIGEST)
        rig.regroup()
    return rig


def size(step):
    return sum(map(len, step.values()))


def test_streams_go_on_unchanged_in_a_new_epoch_and_before_new_arrivals():
    rig = Rig(max_num_seqs=1)
    rig.add(request(1, max_tokens=9))
    rig.step(3)
    rig.fail()
    rig.add(request(2))
    assert (rig.state, rig.engine.stats().waiting) == ("recovering", 2)
    rig.regroup()
    assert rig.next_step == {"1": range(9)}
    rig.run()
    rig.assert_answered(request(1, max_tokens=9), request(2))
    assert rig.engine.stats().recoveries == 1


def test_nothing_runs_until_the_canary_has_passed():
    rig = Rig()
    rig.fail()
    rig.begin_epoch()
    rig.add(request(1))
    rig.step()
    assert (rig.state, rig.engine.stats().running) == ("recovering", 0)
    assert all("1" not in step for step in rig.steps)


def test_a_canary_that_is_not_finite_is_an_error():
    with pytest.raises(CanaryError):
        Rig(poisons={0: Poison("non_finite", 0)})


def test_a_late_result_of_an_old_epoch_is_dropped():
    rig = Rig()
    rig.add(request(1))
    late = replace(rig.rank.run(rig.in_flight[0]), tokens=[[999]])
    rig.fail()
    rig.engine.commit(late, rig.now)
    rig.regroup()
    rig.engine.commit(late, rig.now)
    rig.run()
    rig.assert_answered(request(1))


def test_an_incident_names_the_root_cause_and_not_its_effects():
    rig = Rig()
    rig.fail(Fault("collective", "a peer has gone", 0), Fault("died", "it was killed", 1))
    assert [incident.cause for incident in rig.engine.stats().incidents] == ["rank 1: it was killed"]


def test_repeated_failure_backs_off_and_ends_unhealthy_with_errors():
    rig, waits_s = Rig(), []
    rig.add(request(1, max_tokens=50))
    for _ in range(MAX_FAILURES_IN_A_ROW):
        rig.regroup()
        rig.step()
        waits_s.append(rig.fail(DIGEST).wait_s)
    assert waits_s == [0, 0, 0.25, 0.5, 1, 2, 4, UNHEALTHY_RETRY_S]
    assert rig.state == "unhealthy"
    rig.add(request(2))
    assert [rig.error(number).kind for number in (1, 2)] == ["unavailable"] * 2
    assert "the tables differ" in rig.error(2).message


def test_sustained_progress_resets_the_back_off():
    rig = backing_off()
    rig.wait(SUSTAINED_S)
    rig.step()
    assert rig.fail(DIGEST).wait_s == 0


def test_a_long_idle_spell_after_service_resets_the_back_off():
    rig = backing_off()
    rig.run()
    rig.wait(SUSTAINED_S)
    rig.add(request(2))
    assert rig.fail(DIGEST).wait_s == 0


def test_brief_progress_does_not_reset_the_back_off():
    rig = backing_off()
    rig.wait(SUSTAINED_S - 1)
    rig.step(20)
    assert rig.fail(DIGEST).wait_s == 1


def test_the_time_that_a_step_was_frozen_does_not_reset_the_back_off():
    rig = backing_off()
    rig.step()
    rig.wait(3 * SUSTAINED_S)
    assert rig.fail(Fault("frozen", "it is silent", 0)).wait_s == 1


def test_a_group_can_stay_unhealthy_for_days_and_come_back():
    rig = Rig()
    for _ in range(5000):
        rig.wait(rig.fail().wait_s)
    assert rig.state == "unhealthy"
    rig.regroup()
    rig.add(request(1))
    rig.run()
    rig.assert_answered(request(1))


def test_a_group_that_has_just_come_back_can_isolate_a_poison_request():
    rig = Rig()
    while rig.state != "unhealthy":
        rig.fail()
    rig.regroup()
    rig.add(request(1), request(2))
    rig.run(lambda step: [Fault("died", "boom", 0)] if "1" in step else None)
    assert rig.error(1).kind == "failed"
    rig.assert_answered(request(2))


def test_requests_wait_for_a_recovery_only_until_its_deadline():
    rig = Rig(recovery_timeout_s=60)
    rig.fail()
    rig.add(request(1))
    rig.wait(60)
    assert rig.error(1) is None
    rig.wait(1)
    assert (rig.state, rig.error(1).kind) == ("unhealthy", "unavailable")


def test_a_model_that_is_refused_at_start_is_not_retried_as_a_recovery():
    recovery = Recovery(timeout_s=60)
    recovery.epoch_ended(0, idle=True)
    recovery.choose_remedy([Fault("refused", "a tensor is missing", 0)], 1, 0, isolating=False, requests=0)
    assert recovery.state == "unhealthy"


@pytest.mark.parametrize(("kind", "restarts"), [("collective", True), ("no_room", False)])
def test_three_failed_regroups_restart_every_rank_unless_room_is_what_is_missing(kind, restarts):
    rig = Rig()
    rig.fail()
    assert [rig.fail(Fault(kind, "")).restart_group for _ in range(3)] == [False, False, restarts]


@pytest.mark.parametrize(("interval_s", "retired"), [(600, {1}), (2000, set())])
def test_a_device_is_retired_for_three_faults_within_an_hour(interval_s, retired):
    rig = Rig()
    for _ in range(3):
        rig.regroup()
        rig.wait(interval_s)
        remedy = rig.fail(Fault("device", "CUDA error", 1))
    assert (remedy.replace_ranks, remedy.retire_ranks) == ({1}, retired)


def test_out_of_memory_retries_with_smaller_steps_and_blames_nobody():
    rig = Rig(max_num_batched_tokens=32)
    rig.add(request(1, prompt=40))
    remedies = rig.run(lambda step: [OUT_OF_MEMORY] if size(step) > 3 else None)
    rig.assert_answered(request(1, prompt=40))
    assert [(remedy.wait_s, remedy.replace_ranks) for remedy in remedies] == [(0, set())] * 4
    assert max(map(size, rig.steps)) == 2


def test_steps_grow_back_under_unbroken_load():
    rig = Rig(max_num_batched_tokens=8)
    rig.add(*(request(number, prompt=1, max_tokens=60) for number in (1, 2, 3)))
    rig.fail(OUT_OF_MEMORY)
    rig.regroup()
    assert size(rig.next_step) == 1
    for _ in range(12):
        rig.step()
        rig.wait(FIRST_PATIENCE_S)
    assert rig.next_step.keys() == {"1", "2", "3"}


def test_a_step_size_that_fails_again_is_tried_ever_more_rarely():
    budget, failures = StepBudget(64), []
    for now in range(400):
        budget.regrow(now)
        if budget.tokens > 32:
            failures.append(now)
            budget.shrink(budget.tokens, now)
    assert failures == [0, 10, 30, 70, 150, 310]


def test_a_request_that_runs_out_of_memory_at_any_size_fails_and_leaves_steps_whole():
    rig = Rig(max_num_batched_tokens=32)
    rig.add(request(1))
    rig.run(lambda step: [OUT_OF_MEMORY])
    rig.add(request(2, prompt=40))
    assert (rig.error(1).kind, size(rig.next_step)) == ("failed", 32)


def test_a_request_that_outgrows_a_smaller_pool_fails_when_it_gets_there_and_the_rest_go_on():
    rig = Rig()
    stops_in_time = request(3, max_tokens=58, stop=fault_free(request(3)).tokens[-1:])
    rig.add(request(1, max_tokens=30), request(2), stops_in_time, request(4, prompt=12))
    rig.step(2)
    rig.fail()
    rig.regroup(num_blocks=3)
    assert (rig.error(4).kind, rig.error(1), len(rig.tokens(3))) == ("too_long", None, 2)
    rig.run()
    assert (rig.error(1).kind, rig.outputs["1"][-1].position, rig.pool.in_use) == ("too_long", 12, 0)
    assert "needs 36 tokens, but the model's context is now 12" in rig.error(1).message
    rig.assert_answered(request(2), stops_in_time)


def test_growing_the_group_is_no_incident_and_restores_the_context():
    rig = Rig(num_blocks=3)
    rig.add(request(1))
    rig.engine.suspend(rig.now)
    rig.regroup(num_blocks=64)
    rig.run()
    rig.assert_answered(request(1))
    assert (rig.engine.stats().max_model_len, list(rig.engine.stats().incidents)) == (64, [])
