"""Copies from the host to the device that make neither of them wait."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.workers.backends.cuda.device import Device, Marker

_PAGES = 4


class Uploader:
    """Stages each array in a ring of pinned pages.

    A copy reads its page only when its turn comes, which can be a whole step later. So a page is filled
    from front to back, and filled again only after the device has passed a marker behind its last copy.
    """

    def __init__(self, device: Device, page_bytes: int = 2 * 2**20) -> None:
        self._device = device
        self._page_bytes = page_bytes
        self._pages = [device.pinned(page_bytes) for _ in range(_PAGES)]
        self._last_read: list[Marker | None] = [None] * _PAGES
        self._page = self._filled = 0

    def send(self, array: NDArray[np.generic], target: Tensor) -> Tensor:
        """Queue a copy of `array` over the first bytes of `target`, and return the rows that it covers."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        covered = target[: len(source) // (target.stride(0) * target.itemsize)]
        target_bytes = covered.view(-1).view(torch.uint8)
        assert len(target_bytes) == len(source), f"{len(source)} bytes do not fit rows of {target.shape}"
        for first in range(0, len(source), self._page_bytes):
            piece = source[first : first + self._page_bytes]
            staged = self._take(len(piece))
            staged.numpy()[:] = piece
            target_bytes[first : first + len(piece)].copy_(staged, non_blocking=True)
        return covered

    def upload(self, array: NDArray[np.generic], dtype: torch.dtype) -> Tensor:
        """Queue a copy of `array` to memory of its own, whose values are of the same size."""
        return self.send(array, torch.empty(array.shape, dtype=dtype, device=self._device.name))

    def _take(self, size: int) -> Tensor:
        if self._filled + size > self._page_bytes:
            following = (self._page + 1) % _PAGES
            if (marker := self._last_read[following]) is not None:
                self._device.wait(marker)
            self._last_read[self._page] = self._device.mark()
            self._page, self._filled = following, 0
        first = self._filled
        self._filled += -(-size // 16) * 16
        return self._pages[self._page][first : first + size]
