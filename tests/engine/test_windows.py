"""Blocks behind a window are freed, and the prefix cache stays right."""

import pytest

from lockstep.workers.protocol.cache_kinds import PagedKv
from lockstep.workers.protocol.cache_layout import lay_out_cache
from tests.engine.rig import Rig, request


def test_block_use_stays_flat_over_ten_windows_in_a_pool_that_holds_two():
    rig, long = Rig(num_blocks=8, windows=(16,), max_model_len=200, max_num_batched_tokens=8), request(1, 20, 160)
    in_use = []
    rig.add(long)
    rig.run(lambda _: in_use.append(rig.pool.in_use))
    rig.assert_answered(long)
    assert rig.engine.stats().max_model_len == 200
    assert max(in_use[4:20]) == max(in_use[20:]) == 5


def test_only_the_full_layers_of_a_mixed_model_grow():
    rig = Rig(40, windows=(8, 8, None), max_num_batched_tokens=4, max_model_len=128)
    long, in_use = request(1, 4, 100), []
    rig.add(long)
    rig.run(lambda _: in_use.append(rig.pool.in_use))
    rig.assert_answered(long)
    assert in_use[90] - in_use[50] == 40 // 4


@pytest.mark.parametrize("windows", [(8,), (8, None)])
@pytest.mark.parametrize("prompt_len", [7, 8, 9, 50])
def test_a_repeated_prompt_is_cached_below_at_and_past_the_window(windows, prompt_len):
    rig = Rig(windows=windows, max_num_batched_tokens=5)
    hits = [rig.run_alone(request(number, range(prompt_len))) for number in (1, 2)]
    assert hits == [0, (prompt_len - 1) // 4 * 4]


def test_a_prefix_is_reused_only_where_its_whole_window_is_still_cached():
    rig = Rig(num_blocks=6, windows=(8,), max_num_batched_tokens=4)
    rig.run_alone(request(1, range(41), max_tokens=1))
    assert rig.run_alone(request(2, [*range(40), 7], max_tokens=1)) == 40
    assert rig.run_alone(request(3, [*range(24), 7], max_tokens=1)) == 0


@pytest.mark.parametrize(
    ("layers", "depth", "groups"),
    [((None,) * 30, 30, 1), ((8, None) * 13, 13, 2), (((8,) * 5 + (None,)) * 4 + (8, 8), 4, 7)],
)
def test_every_layer_has_a_place_of_its_own_in_a_group_with_its_window(layers, depth, groups):
    kinds = tuple(map(PagedKv, layers))
    layout = lay_out_cache(kinds)
    assert (layout.depth, len(layout.kinds), len(set(layout.places))) == (depth, groups, len(layers))
    assert tuple(layout.kinds[group] for group, _ in layout.places) == kinds
