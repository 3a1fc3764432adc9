"""Priority orders the sequences that wait, and starves none."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.engine.waiting import MAX_OVERTAKES, WaitingQueue
from tests.engine.rig import Rig, request


def starts(rig):
    return [int(request_id) for step in rig.steps for request_id, span in step.items() if span.start == 0]


def test_the_lowest_priority_starts_first_and_equals_keep_their_order():
    rig = Rig(max_num_seqs=1)
    requests = [request(number, priority=priority) for number, priority in enumerate([5, 0, -1, 5, 0], 1)]
    rig.add(*requests)
    rig.run()
    assert starts(rig) == [3, 2, 5, 1, 4]
    rig.assert_answered(*requests)


def test_an_urgent_request_takes_no_seat_from_one_that_runs():
    rig = Rig(max_num_seqs=1)
    rig.add(request(1, priority=9))
    rig.add(request(2, priority=-9))
    rig.run()
    assert [next(iter(step)) for step in rig.steps] == ["1"] * 4 + ["2"] * 4


def test_a_resumed_reply_goes_before_an_urgent_request():
    rig = Rig(max_num_seqs=1)
    rig.add(request(1, priority=-9), replace(request(2, priority=9, resumed=True), prompt_len=5))
    rig.run()
    assert starts(rig) == [2, 1]


@pytest.mark.parametrize("new_epoch", [False, True])
def test_a_resumed_request_that_never_started_keeps_its_place_by_priority(new_epoch):
    rig = Rig(max_num_seqs=1)
    rig.add(request(1))
    rig.add(request(2, priority=9, resumed=True), request(3, priority=-9, resumed=True), request(4))
    if new_epoch:
        rig.fail()
        rig.regroup()
    rig.run()
    assert starts(rig) == [1, 3, 4, 2]


def test_after_a_failure_those_that_ran_go_first_and_the_rest_keep_their_priority():
    rig = Rig(max_num_seqs=1)
    rig.add(request(1, priority=9))
    rig.add(request(2, priority=5), request(3, priority=-5))
    rig.fail()
    rig.regroup()
    rig.run()
    assert starts(rig) == [1, 3, 2]


def test_an_old_backlog_gets_a_share_of_the_starts_and_never_shuts_urgent_requests_out():
    rig, urgent = Rig(max_num_seqs=1), range(10, 10 + 3 * MAX_OVERTAKES)
    rig.add(*(request(number, priority=100) for number in (1, 2, 3)), *map(request, urgent))
    rig.run()
    assert starts(rig)[MAX_OVERTAKES :: MAX_OVERTAKES + 1] == [1, 2, 3]


def test_a_large_request_whose_turn_has_come_is_not_passed_by_small_urgent_ones():
    rig = Rig(num_blocks=8)
    rig.add(request(1), request(2, prompt=30, max_tokens=2, priority=100))
    for number in range(3, 40):
        rig.add(request(number, prompt=2))
        rig.step()
    rig.run()
    assert starts(rig).index(2) == 1 + MAX_OVERTAKES


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.one_of(st.integers(0, 3), st.sampled_from(["start", "abort"])), max_size=40))
def test_under_endless_urgent_arrivals_each_starts_once_and_within_its_bound(events):
    queue, starts_left = WaitingQueue(), {}

    def add(number, priority):
        starts_left[str(number)] = (len(starts_left) + 1) * (MAX_OVERTAKES + 1)
        queue.add(Sequence(request(number, priority=priority)))

    def start():
        queue.take(sequence := queue.peek())
        del starts_left[sequence.id]
        for request_id in starts_left:
            starts_left[request_id] -= 1
            assert starts_left[request_id] > 0

    for number, event in enumerate(events):
        if isinstance(event, int):
            add(number, event)
        elif starts_left and event == "start":
            start()
        elif starts_left:
            queue.discard(starts_left.popitem()[0])
    for number in range(100, 100 + len(starts_left) * (MAX_OVERTAKES + 1)):
        add(number, -1)
        start()
    assert all(int(request_id) >= 100 for request_id in starts_left)
    while starts_left:
        start()
    assert queue.peek() is None
