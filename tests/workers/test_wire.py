import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lockstep
from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.protocol.messages import Failed, Load, Placement
from lockstep.workers.protocol.sampling import Logprobs, SamplingParams
from lockstep.workers.protocol.steps import Admission, StepResult
from lockstep.workers.protocol.wire import HEADER, decode, encode


def round_trip(value):
    frame = encode(value)
    assert HEADER.unpack_from(frame) == (len(frame) - HEADER.size,)
    return decode(frame[HEADER.size :])


@pytest.mark.parametrize(
    "value",
    [
        Load(WorkerConfig(ModelSource("a/b", "c" * 40, None, ["config.json"]), 64), Placement(1, 2)),
        SamplingParams(temperature=1e-40, seed=2**64 - 1, logit_bias={0: -100.0, 50256: 0.1}),
        StepResult(1, 2, 2**64 - 1, [[3], []], {0: [Logprobs(-0.1, [3], [-0.1])]}, [1]),
        Failed("refused", "cannot read /models/caf\udce9/config.json"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_message_arrives_equal(value):
    assert round_trip(value) == value


@given(arrays.arrays(st.sampled_from(["?", "i4", ">i4", "u8", "f4"]), arrays.array_shapes(min_dims=0, min_side=0)))
def test_an_array_keeps_its_type_shape_and_bits_whatever_its_layout(array):
    got = round_trip(Admission(0, array.T, 0, SamplingParams(), None)).tokens
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())
    assert not got.flags.writeable


@pytest.mark.parametrize("value", [Path("a"), {1}, np.array([None]), np.zeros(1, [("field", "i4")])], ids=repr)
def test_what_could_not_be_rebuilt_is_refused_by_the_sender(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([value])


def test_a_peer_cannot_name_a_class_that_is_not_a_message():
    with pytest.raises(KeyError, match="Path"):
        decode(msgpack.packb({"\0": ["Path", "a"]}))


def test_the_messages_import_no_heavy_library():
    code = "import sys, lockstep.workers.protocol.messages; "
    code += "print(*{'torch', 'numba', 'ray', 'transformers'} & set(sys.modules))"
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=Path(lockstep.__file__).parents[1], text=True)
    assert imported.split() == []
