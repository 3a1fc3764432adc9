import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.layers.slices import Shard
from lockstep.workers.ops.experts import Routing
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices, plan_shards

NORM = NormSpec("rms", 1e-5)
SMOLLM = ModelSpec(
    "llama",
    49152,
    576,
    8192,
    (LayerSpec(Attention(9, 3, 64), Mlp(1536, "silu"), NORM),) * 30,
    NORM,
    tied_embeddings=True,
)


@st.composite
def plans(draw):
    kv_heads = draw(st.integers(1, 8))
    heads = kv_heads * draw(st.integers(1, 8))
    attention = Attention(heads, kv_heads, 64, qkv_bias=True, out_bias=True)
    mlp = Mlp(draw(st.integers(heads, 60_000)), "silu", gated=draw(st.booleans()), biased=True)
    experts = Experts(Routing(4, 2, True), draw(st.integers(heads, 20_000)), "silu")
    spec = replace(
        SMOLLM,
        layers=(LayerSpec(attention, mlp, NORM), LayerSpec(attention, experts, NORM)),
        vocab_size=draw(st.integers(heads, 300_000)),
        max_positions=draw(st.integers(1, 5000)),
        learned_positions=True,
        tied_embeddings=draw(st.booleans()),
    )
    return spec, plan_shards(spec, draw(st.integers(1, heads)))


def assert_tiles(parts, total):
    assert (parts[0].start, parts[-1].stop) == (0, total)
    assert all(one.stop == other.start for one, other in itertools.pairwise(parts))


@given(plans())
def test_every_split_dimension_is_covered_once_and_about_evenly(plan):
    spec, shards = plan
    for role, layer in [("query", 0), ("up", 0), ("embedding", 0), ("positions", 0), ("expert_up", 1)]:
        axes = [ModelSlices(spec, shard)[layer][role].outputs for shard in shards]
        assert_tiles([axis.part for axis in axes], axes[0].size)
        even = axes[0].size / len(shards)
        assert all(abs(len(axis.part) - even) < (64 if role == "query" else max(1, even / 8)) for axis in axes)
        assert role == "positions" or all(axis.part for axis in axes)


@given(plans())
def test_a_rank_holds_just_the_kv_heads_that_its_query_heads_use(plan):
    spec, shards = plan
    (attention,) = spec.attention
    for shard in shards:
        heads, kv_heads = attention.head_ranges(shard)
        used = [head * attention.num_kv_heads // attention.num_heads for head in heads]
        assert [kv_heads[index] for index in attention.heads(shard).kv_head_of] == used
        assert set(kv_heads) == set(used)


@given(plans())
def test_only_norms_routers_and_kv_heads_are_ever_held_twice(plan):
    spec, shards = plan
    slices = [ModelSlices(spec, shard) for shard in shards]
    for role, layer, part in slices[0]:
        if role not in {"key", "value", "router", "attention_norm", "mlp_norm", "final_norm"}:
            biases = (role in {"query", "attention_out", "gate", "up", "down"}) * part.shape[0]
            assert sum(each[layer][role].size for each in slices) == math.prod(part.shape) + biases


def test_nine_and_three_heads_split_five_and_four_with_two_kv_heads_each():
    ranges = [SMOLLM.attention[0].head_ranges(shard) for shard in plan_shards(SMOLLM, 2)]
    assert ranges == [(range(5), range(2)), (range(5, 9), range(1, 3))]


def test_one_rank_counts_the_published_parameters_of_smollm():
    assert ModelSlices(SMOLLM, Shard()).parameters == 134_515_008


@pytest.mark.parametrize("ranks", [0, 10])
def test_an_impossible_rank_count_is_refused_with_the_range(ranks):
    with pytest.raises(ModelError, match=f"is {ranks}, .* 9 query heads .* 1 to 9"):
        plan_shards(SMOLLM, ranks)
