import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.workers.errors import ModelError
from lockstep.workers.specs.model import Mixture, ModelSpec
from lockstep.workers.specs.sharding import count_parameters, plan_shards, slice_weights


def spec_with(heads, kv_heads, **sizes):
    fields = {
        "family": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "num_layers": 30,
        "head_size": 64,
        "mlp_size": 1536,
        "max_positions": 8192,
        "norm": "rms",
        "norm_eps": 1e-5,
        "activation": "silu",
        "gated_mlp": True,
        "tied_embeddings": True,
        "biased": frozenset(),
        "rope_frequencies": (1.0,),
    }
    return ModelSpec(num_heads=heads, num_kv_heads=kv_heads, **fields | sizes)


@st.composite
def plans(draw):
    kv_heads = draw(st.integers(1, 8))
    heads = kv_heads * draw(st.integers(1, 8))
    spec = spec_with(
        heads,
        kv_heads,
        vocab_size=draw(st.integers(heads, 300_000)),
        mlp_size=draw(st.integers(heads, 60_000)),
        max_positions=draw(st.integers(1, 5000)),
        rope_frequencies=draw(st.sampled_from([None, (1.0,)])),
        gated_mlp=draw(st.booleans()),
        tied_embeddings=draw(st.booleans()),
        mixture=draw(
            st.none()
            | st.builds(Mixture, st.just(4), st.just(2), st.integers(heads, 20_000), st.just(True), st.just((1, 3)))
        ),
        biased=frozenset({"query", "attention_out", "up", "down"}),
    )
    return spec, plan_shards(spec, draw(st.integers(1, heads)))


def assert_tiles(parts, total):
    assert (parts[0].start, parts[-1].stop) == (0, total)
    assert all(one.stop == other.start for one, other in itertools.pairwise(parts))


@given(plans())
def test_every_split_dimension_is_covered_once_and_about_evenly(plan):
    spec, shards = plan
    totals = {"heads": spec.num_heads, "mlp": spec.mlp_size, "vocab": spec.vocab_size, "positions": spec.max_positions}
    if spec.mixture:
        totals["expert_mlp"] = spec.mixture.mlp_size
    for name, total in totals.items():
        parts = [getattr(shard, name) for shard in shards]
        assert_tiles(parts, total)
        even = total / len(shards)
        assert all(abs(len(part) - even) < (1 if name == "heads" else max(1, even / 8)) for part in parts)
    assert all(shard.heads and shard.mlp and shard.vocab for shard in shards)


@given(plans())
def test_a_rank_holds_just_the_kv_heads_that_its_query_heads_use(plan):
    spec, shards = plan
    for shard in shards:
        used = [head * spec.num_kv_heads // spec.num_heads for head in shard.heads]
        assert [shard.kv_heads[index] for index in shard.kv_head_of] == used
        assert set(shard.kv_heads) == set(used)


@given(plans())
def test_only_norms_routers_and_kv_heads_are_ever_held_twice(plan):
    spec, shards = plan
    slices = [slice_weights(spec, shard) for shard in shards]
    for role in slices[0].keys() - {"key", "value", "router", "attention_norm", "mlp_norm", "final_norm"}:
        shape = slices[0][role].shape
        assert sum(each[role].size for each in slices) == math.prod(shape) + (role in spec.biased) * shape[0]


def test_nine_and_three_heads_split_five_and_four_with_two_kv_heads_each():
    shards = plan_shards(spec_with(9, 3), 2)
    assert [(shard.heads, shard.kv_heads) for shard in shards] == [(range(5), range(2)), (range(5, 9), range(1, 3))]


def test_one_rank_counts_the_published_parameters_of_smollm():
    spec = spec_with(9, 3)
    assert count_parameters(spec, *plan_shards(spec, 1)) == 134_515_008


@pytest.mark.parametrize("ranks", [0, 10])
def test_an_impossible_rank_count_is_refused_with_the_range(ranks):
    with pytest.raises(ModelError, match=f"is {ranks}, .* 9 query heads .* 1 to 9"):
        plan_shards(spec_with(9, 3), ranks)
