import numpy as np
import torch

from lockstep.workers.weights import BFLOAT16, DTYPES, convert


def test_every_bfloat16_widens_as_in_torch():
    bits = np.arange(2**16, dtype=np.uint16)
    expected = torch.from_numpy(bits).view(torch.bfloat16).float().numpy()
    np.testing.assert_array_equal(convert(bits.view(BFLOAT16), DTYPES["float32"]), expected)


def test_float32_rounds_to_bfloat16_as_in_torch_at_every_tie_and_nan():
    low_halves = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low_halves).view(np.float32)
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(convert(convert(values, BFLOAT16), DTYPES["float32"]), expected)
