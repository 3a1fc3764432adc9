from dataclasses import replace

import pytest

from lockstep.workers.errors import DigestMismatchError
from tests.engine.rig import Rig, request
from tests.simulator.model import Poison, fault_free

PROMPT = range(1, 14)


def admission_order(rig):
    return list(dict.fromkeys(request_id for step in rig.steps for request_id in step))


def test_a_long_prompt_is_chunked_under_the_budget_and_its_last_token_is_never_computed():
    rig = Rig(max_num_batched_tokens=5)
    rig.run_alone(request(1, prompt=12, max_tokens=2))
    assert [step["1"] for step in rig.steps] == [range(5), range(5, 10), range(10, 12), range(12, 13)]


def test_a_running_sequence_gains_a_token_in_every_step_of_a_long_prefill():
    rig = Rig(max_num_batched_tokens=5)
    rig.add(request(1, prompt=1, max_tokens=20), request(2, prompt=40))
    rig.run()
    assert [(len(step["1"]), len(step["2"])) for step in rig.steps[:10]] == [(1, 4)] * 10


def test_one_step_is_planned_ahead_of_its_token_and_no_more():
    rig = Rig()
    rig.add(request(1, prompt=6, max_tokens=9))
    assert rig.steps == [{"1": range(6)}, {"1": range(6, 7)}]
    assert rig.tokens(1) == []


def test_the_token_computed_past_a_stop_is_not_reported():
    rig, endless = Rig(), fault_free(request(1, max_tokens=9)).tokens
    rig.run_alone(request(1, max_tokens=9, stop=[endless[2]]))
    assert len(rig.steps) == 4
    assert rig.tokens(1) == endless[:3]
    assert rig.pool.in_use == 0


def test_a_repeated_prompt_is_computed_only_from_its_last_full_block():
    rig = Rig()
    assert rig.run_alone(request(1, PROMPT, max_tokens=1)) == 0
    assert rig.run_alone(request(2, PROMPT, max_tokens=1)) == 12
    assert rig.steps[-1] == {"2": range(12, 13)}


def test_a_wholly_cached_prompt_computes_its_last_block_again_for_the_logits():
    rig = Rig()
    rig.run_alone(request(1, range(8)))
    assert rig.run_alone(request(2, range(8))) == 4


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig()
    rig.run_alone(request(1, range(5), max_tokens=8))
    assert rig.run_alone(request(2, [*range(5), *rig.tokens(1), 7])) == 12


def test_an_equal_block_after_a_different_one_is_not_shared():
    rig = Rig()
    rig.run_alone(request(1, [1] * 4 + [2] * 4 + [3]))
    assert rig.run_alone(request(2, [2] * 4 + [2] * 4 + [3])) == 0


def test_blocks_are_not_shared_before_their_step_commits():
    rig, twins = Rig(), [request(1, PROMPT), request(2, PROMPT)]
    rig.add(*twins)
    assert rig.steps[0] == {"1": range(13), "2": range(13)}


def test_only_equal_salts_share_a_prefix():
    rig = Rig()
    hits = [rig.run_alone(request(n, PROMPT, cache_salt=salt)) for n, salt in enumerate(["a", "b", "", "a"], 1)]
    assert hits == [0, 0, 0, 12]


def test_nothing_is_shared_with_prefix_caching_off():
    rig = Rig(enable_prefix_caching=False)
    assert [rig.run_alone(request(number, PROMPT)) for number in (1, 2)] == [0, 0]


def test_the_least_recently_used_prompt_is_evicted():
    rig, (a, b, c) = Rig(num_blocks=5), ([token] * 9 for token in (1, 2, 3))
    prompts = enumerate([a, b, a, c, a, b], 1)
    assert [rig.run_alone(request(n, prompt, max_tokens=1)) for n, prompt in prompts] == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_sequences_equal_their_solo_runs(caching):
    rig = Rig(num_blocks=10, block_size=16, max_model_len=128, enable_prefix_caching=caching)
    requests = [request(number, prompt=20, max_tokens=60) for number in range(1, 7)]
    rig.add(*requests)
    rig.run()
    rig.assert_answered(*requests)
    assert rig.engine.stats().preemptions > 0
    assert rig.pool.in_use == 0
    assert sum(len(step.get("1", ())) for step in rig.steps) == 79, "the oldest was preempted"


def test_a_preempted_sequence_goes_before_those_that_never_ran():
    rig = Rig(num_blocks=4, max_num_seqs=2)
    rig.add(*(request(number, prompt=4, max_tokens=12) for number in (1, 2, 3)))
    rig.run()
    starts = [request_id for step in rig.steps for request_id, span in step.items() if span.start == 0]
    assert starts[:4] == ["1", "2", "2", "3"]


def test_a_large_request_is_not_overtaken_by_a_stream_of_small_ones():
    rig = Rig(num_blocks=8)
    rig.add(request(1), request(2, prompt=30, max_tokens=2))
    for number in range(3, 20):
        rig.add(request(number, prompt=2))
        rig.step()
    rig.run()
    assert admission_order(rig) == [str(number) for number in range(1, 20)]


def test_an_aborted_sequence_keeps_its_blocks_until_its_last_step_retires():
    rig = Rig()
    rig.add(request(1))
    rig.abort(1)
    rig.step()
    assert rig.pool.in_use == 2
    rig.step()
    assert (rig.pool.in_use, len(rig.in_flight), rig.outputs["1"]) == (0, 0, [])


def test_a_sequence_aborted_in_the_queue_never_runs():
    rig = Rig(max_num_seqs=1)
    rig.add(request(1), request(2))
    rig.abort(2)
    rig.run()
    assert admission_order(rig) == ["1"]


def test_an_id_can_be_submitted_again_while_its_aborted_steps_are_in_flight():
    rig = Rig()
    rig.add(request(1))
    rig.abort(1)
    rig.run_alone(request(1))


def test_a_shared_prefix_outlives_the_sequence_that_computed_it():
    rig, sharer = Rig(num_blocks=8), request(2, PROMPT, max_tokens=12)
    rig.add(request(1, PROMPT, max_tokens=12))
    rig.step()
    rig.add(sharer)
    rig.step(2)
    rig.abort(1)
    rig.add(request(3, prompt=15))
    rig.run()
    rig.assert_answered(sharer, request(3, prompt=15))
    assert rig.outputs["2"][0].cached_tokens == 12


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize(("score_from", "cached"), [(1, 0), (8, 4), (9, 8), (12, 8)])
def test_scored_positions_are_computed_even_if_they_are_cached(max_tokens, score_from, cached):
    rig = Rig(max_num_batched_tokens=3)
    rig.run_alone(request(1, PROMPT))
    assert rig.run_alone(request(2, PROMPT, max_tokens, stop=PROMPT[-1:], score_from=score_from)) == cached
    assert rig.tokens(2)[: 13 - score_from] == list(PROMPT[score_from:])


def test_a_prompt_that_fills_the_context_and_the_pool_can_be_scored():
    rig = Rig(num_blocks=16)
    rig.run_alone(request(1, prompt=64, max_tokens=0, score_from=1))
    assert len(rig.tokens(1)) == 63


def test_logits_that_are_not_finite_fail_only_their_row():
    rig = Rig(poisons={2: Poison("non_finite", 7)})
    rig.add(request(1), request(2), request(3))
    rig.run()
    rig.assert_answered(request(1), request(3))
    assert (rig.error(2).kind, len(rig.tokens(2))) == ("failed", 2)
    assert (rig.engine.stats().epoch, rig.pool.in_use) == (1, 0)


def test_one_wrong_table_entry_changes_the_digest():
    rig = Rig()
    rig.add(request(1))
    rig.step()
    rig.rank.tables.array[0, rig.in_flight[0].slots[0], 0] += 1
    with pytest.raises(DigestMismatchError):
        rig.step()


def test_a_resumed_request_goes_before_the_queue_and_is_not_refused_for_load():
    rig = Rig(max_num_seqs=1, max_waiting_seqs=2)
    for each in [request(1), request(2), request(3), request(4), replace(request(5), prompt_len=5, resumed=True)]:
        rig.add(each)
    rig.run()
    assert admission_order(rig) == ["1", "5", "2", "3"]
    assert rig.error(4).kind == "overloaded"


def test_the_choices_of_one_call_are_refused_together_with_the_numbers():
    rig = Rig(max_waiting_seqs=2)
    rig.add(request(1), request(2), request(3))
    assert [rig.error(number).kind for number in (1, 2, 3)] == ["overloaded"] * 3
    assert "3 sequences would be waiting, over the limit of 2" in rig.error(1).message
    assert (rig.engine.stats().waiting, rig.steps) == (0, [])


def test_the_context_is_no_more_than_the_pool_holds():
    rig = Rig(num_blocks=3)
    rig.run_alone(request(1, prompt=6, max_tokens=6))
    rig.add(request(2, prompt=6, max_tokens=7))
    rig.run()
    assert (rig.engine.stats().max_model_len, rig.error(2).kind, len(rig.tokens(2))) == (12, "too_long", 6)


def test_streams_wait_for_only_so_many_prompt_tokens_and_a_lone_prompt_takes_the_whole_budget():
    rig = Rig(max_num_batched_tokens=16, prompt_tokens_beside_streams=4)
    rig.add(request(1, prompt=32, max_tokens=6), request(2, prompt=40))
    rig.run()
    rig.assert_answered(request(1, prompt=32, max_tokens=6), request(2, prompt=40))
    assert [sum(map(len, step.values())) for step in rig.steps[:9]] == [16, 16, *[1 + 4] * 5, 16, 4]


def test_a_short_prompt_does_not_wait_for_a_long_one_which_keeps_half_the_budget():
    rig = Rig(max_num_batched_tokens=8, max_model_len=256, num_blocks=128)
    requests = [request(1, prompt=200), request(3, prompt=10, max_tokens=1), request(4, prompt=200)]
    rig.add(*requests)
    rig.run()
    rig.assert_answered(*requests)
    assert [{name: len(span) for name, span in step.items()} for step in rig.steps[:4]] == [
        *[{"1": 4, "3": 4}] * 2,
        {"1": 6, "3": 2},
        {"1": 8},
    ]


@pytest.mark.parametrize("windows", [(None,), (None, 8)])
@pytest.mark.parametrize("budget", [32, 512])
def test_requests_that_arrive_together_compute_their_prefix_once(budget, windows):
    rig = Rig(max_num_batched_tokens=budget, max_model_len=256, num_blocks=512, windows=windows)
    requests = [request(number, [*range(128), number, number]) for number in range(1, 7)]
    rig.add(*requests)
    rig.run()
    rig.assert_answered(*requests)
    assert sum(position < 128 for step in rig.steps for span in step.values() for position in span) == 128


def test_a_request_that_waits_for_a_prefix_computes_it_if_the_other_is_aborted():
    rig = Rig(max_num_batched_tokens=16, max_model_len=256)
    rig.add(request(1, range(128)), request(2, range(128)))
    rig.abort(1)
    rig.run()
    rig.assert_answered(request(2, range(128)))
