import numpy as np
import pytest
import torch

from lockstep.workers.backends.cuda.uploads import Uploader


class LateDevice:
    """Does each copy as late as a GPU may: only when the host waits for something behind it."""

    def __init__(self, monkeypatch):
        self._queue, self._done, self.waits = [], 0, 0
        self._copy = torch.Tensor.copy_
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, non_blocking: self._queue.append(pair))

    def pinned(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8)

    def mark(self):
        return len(self._queue)

    def wait(self, marker):
        self.waits += 1
        for pair in self._queue[self._done : marker]:
            self._copy(*pair)
        self._done = max(self._done, marker)


def test_no_page_is_refilled_before_the_device_has_read_it(monkeypatch):
    device, random = LateDevice(monkeypatch), np.random.default_rng(0)
    uploader = Uploader(device, page_bytes=64)
    arrays = [random.integers(2**31, size=size, dtype=np.int32) for size in random.integers(0, 90, 200)]
    sent = [uploader.send(array, torch.zeros(90, dtype=torch.int32)) for array in arrays]
    device.wait(device.mark())
    assert [target.tolist() for target in sent] == [array.tolist() for array in arrays]


def test_the_host_does_not_wait_while_the_ring_has_room(monkeypatch):
    device = LateDevice(monkeypatch)
    uploader = Uploader(device, page_bytes=64)
    for _ in range(16):
        uploader.send(np.arange(4, dtype=np.int32), torch.zeros(4, dtype=torch.int32))
    assert device.waits == 0


def test_an_array_too_large_for_its_target_is_not_sent(monkeypatch):
    with pytest.raises(AssertionError, match="do not fit"):
        Uploader(LateDevice(monkeypatch)).send(np.arange(5, dtype=np.int32), torch.zeros(4, dtype=torch.int32))
