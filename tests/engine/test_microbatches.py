"""How the decodes and prefills are dealt out over pipeline stages."""

import pytest

from lockstep.workers.protocol.parallel import ParallelLayout
from tests.engine.rig import Rig, request


def rig_of(stages, compute_bound_decodes=256, **settings):
    offered = {"layout": ParallelLayout(stages=stages), "compute_bound_decodes": compute_bound_decodes}
    return Rig(512, offered=offered, **{"max_num_seqs": 16} | settings)


@pytest.mark.parametrize(
    ("stages", "streams", "compute_bound_decodes", "sizes"),
    [(2, 16, 256, [8, 8]), (3, 11, 256, [3, 4, 4]), (4, 2, 256, [1, 1]), (3, 16, 4, [4, 4, 4, 4]), (3, 15, 4, [5] * 3)],
)
def test_each_stage_has_an_even_share_and_a_further_step_only_if_none_is_small(
    stages, streams, compute_bound_decodes, sizes
):
    rig, requests = rig_of(stages, compute_bound_decodes), [request(n, max_tokens=30) for n in range(1, streams + 1)]
    rig.add(*requests)
    rig.step(3 * stages)
    for _ in range(2 * stages):
        assert sorted(len(plan.slots) for plan in rig.in_flight) == sizes
        rig.step()
    rig.run()
    rig.assert_answered(*requests)


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    rig = rig_of(3, max_num_batched_tokens=8)
    rig.add(asked := request(1, prompt=50))
    assert [step["1"] for step in rig.steps] == [range(start, start + 8) for start in (0, 8, 16, 24)]
    rig.run()
    rig.assert_answered(asked)


def test_a_prompt_keeps_to_its_share_of_a_step_while_the_only_stream_is_in_another_stage():
    rig = rig_of(2, max_num_batched_tokens=32, prompt_tokens_beside_streams=4)
    rig.add(request(1, max_tokens=30))
    rig.step(2)
    rig.add(request(2, prompt=20))
    rig.step(4)
    assert {len(step["2"]) for step in rig.steps if "2" in step} == {4}


@pytest.mark.parametrize(("stages", "streams", "most_s"), [(2, 1, 0.03), (4, 1, 0.045), (2, 8, 0.03), (4, 8, 0.03)])
def test_a_long_prompt_is_paced_even_beside_fewer_streams_than_stages(stages, streams, most_s):
    """A step takes 10 ms, and 1 ms more for each token of a prompt. Unpaced, a lone stream's token takes 150 ms."""
    settings = {"max_model_len": 4096, "block_size": 16, "prompt_tokens_beside_streams": 128, "pace_prefills": True}
    rig, free_at, ends = rig_of(stages, windows=(4,), **settings), [0.0] * stages, []

    def step():
        for plan in list(rig.in_flight)[len(ends) :]:
            at, step_s = rig.now, 0.01 + 0.001 * (plan.counts.sum() - len(plan.counts))
            for stage in range(stages):
                at = free_at[stage] = max(at, free_at[stage]) + step_s / stages
            ends.append(at)
        rig.now = ends.pop(0)
        rig.step()

    rig.add(*(request(n, max_tokens=4000) for n in range(1, streams + 1)))
    for _ in range(30):
        step()
    began, tokens = rig.now, len(rig.tokens(1))
    rig.add(request(20, prompt=2500, max_tokens=1))
    while not rig.tokens(20):
        step()
    assert (rig.now - began) / (len(rig.tokens(1)) - tokens) < most_s
