import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.workers.backends.cuda import packing
from tests.workers.backends.cuda.matmul_cases import Coding, in_groups, random_weight


def pack(coding):
    weight = random_weight(5, len(coding.groups), coding)
    return weight, packing.pack_matrices([weight.values], [weight.quant], None, torch.device("cpu"), native_fp8=False)


@settings(deadline=None, derandomize=True)
@given(
    st.sampled_from(["int4", "int8"]),
    st.lists(st.sampled_from([7, 16, 32, 48, 64, 96, 128]), min_size=1, max_size=4),
    st.booleans(),
)
def test_every_value_is_where_the_kernels_look_for_it_and_in_its_own_group(kind, sizes, scattered):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_VALUES_AT_ONCE", 2 * sum(sizes))
        weight, matrix = pack(Coding(kind, np.arange(len(sizes), dtype=np.int32).repeat(sizes), scattered=scattered))
    places, turns = np.arange(sum(sizes)), matrix.qweight[0].numpy().swapaxes(0, 1)
    order = places if matrix.order is None else matrix.order.numpy()
    qweight = np.concatenate([turns & 15, turns >> 4], axis=2) if kind == "int4" else turns
    assert np.array_equal(qweight.reshape(5, -1)[:, places], weight.values[:, order])
    strips = places // turns.shape[2] + matrix.skipped_strips
    groups = strips // (matrix.strips_per_group or 2**30) if matrix.groups is None else matrix.groups[0]
    assert np.array_equal(groups, weight.quant.groups[order])


@pytest.mark.parametrize(
    ("size", "first", "scattered", "strip"),
    [(128, 0, False, 64), (128, 96, False, 32), (32, 16, False, 16), (128, 0, True, 64), (None, 0, False, 64)],
)
def test_the_usual_groupings_need_no_scale_for_each_code(size, first, scattered, strip):
    _, matrix = pack(Coding("int4", in_groups(1024, size, first), scattered=scattered))
    assert matrix.groups is None
    assert matrix.qweight.shape[3] == strip
