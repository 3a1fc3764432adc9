"""Quantized matrices kept on this node's disk, so that a rank that replaces another need not quantize again.

The cache only ever saves time: a file that cannot be read, written or trusted counts as absent.
"""

import contextlib
import logging
import os
import shutil
import time
import uuid
import zlib
from pathlib import Path

import numpy as np

from lockstep.workers.cache_home import cache_home
from lockstep.workers.quantization.bit_packing import QWeight, pack_nibbles, unpack_nibbles
from lockstep.workers.quantization.params import BITS, SCALE_DTYPES, QuantParams
from lockstep.workers.quantization.scheme import Scheme

FORMAT_VERSION = 1
"""Raise it whenever the files' layout, a scheme or the rounding changes."""

_CHECKSUM_BYTES = 4
_KEPT_FREE_BYTES = 2 * 2**30
_KEPT_UNUSED_S = 30 * 24 * 3600
_KEPT_UNUSED_WHEN_CROWDED_S = 3600
_CROWDED_FREE_SHARE = 0.2

logger = logging.getLogger("lockstep.rank")


def cache_root() -> Path:
    return cache_home() / "quantized"


def _remove_unused() -> None:
    """Each new checkpoint of a training run adds a model, so on a crowded disk the oldest go sooner."""
    for used_at, folder in sorted((folder.stat().st_mtime, folder) for folder in cache_root().iterdir()):
        unused_s = time.time() - used_at
        if unused_s > _KEPT_UNUSED_S or (unused_s > _KEPT_UNUSED_WHEN_CROWDED_S and _is_crowded(folder)):
            shutil.rmtree(folder, ignore_errors=True)


def _is_crowded(folder: Path) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.free < _CROWDED_FREE_SHARE * disk.total


class DiskCache:
    """One model in one mode. Each slice of a matrix is a file: scales, zero points, packed values, and a checksum."""

    def __init__(self, key: str) -> None:
        self._folder = cache_root() / f"{key}-v{FORMAT_VERSION}"
        self._writable = True
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            os.utime(self._folder)
            _remove_unused()

    def load(self, name: str, scheme: Scheme, rows: int, columns: range) -> tuple[QWeight, QuantParams] | None:
        try:
            data, checksum = np.split(np.fromfile(self._folder / name, np.uint8), [-_CHECKSUM_BYTES])
        except OSError:
            return None
        size = scheme.packed_bytes(rows, columns, columns.stop)
        if len(data) != size or zlib.crc32(data.data) != int.from_bytes(checksum.tobytes()):
            return None
        groups = scheme.groups_of(columns) - scheme.groups_of(columns)[0]
        count, dtype = rows * (int(groups[-1]) + 1), SCALE_DTYPES[scheme.kind]
        scales, zeros, qweight = np.split(data, [count * dtype.itemsize, count * (dtype.itemsize + scheme.zero_points)])
        qweight = qweight.reshape(rows, -1)
        zero_points = zeros.reshape(rows, -1) if scheme.zero_points else None
        quant = QuantParams(scheme.kind, scales.view(dtype).reshape(rows, -1), zero_points, groups)
        return (unpack_nibbles(qweight)[:, : len(columns)] if BITS[scheme.kind] == 4 else qweight), quant

    def save(self, name: str, qweight: QWeight, quant: QuantParams) -> None:
        if not self._writable:
            return
        parts = [quant.scales, quant.zeros, pack_nibbles(qweight) if BITS[quant.kind] == 4 else qweight]
        draft, checksum = self._folder / f"{name}.{uuid.uuid4().hex}.partial", 0
        try:
            if shutil.disk_usage(self._folder).free < _KEPT_FREE_BYTES + qweight.nbytes:
                raise OSError(f"less than {_KEPT_FREE_BYTES >> 30} GiB would be left")
            with draft.open("wb") as file:
                for part in (np.ascontiguousarray(part).data for part in parts if part is not None):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(checksum.to_bytes(_CHECKSUM_BYTES))
            draft.replace(self._folder / name)
        except OSError as error:
            logger.warning(
                "Cannot keep quantized weights in %s, so the next load repeats this: %s", self._folder, error
            )
            self._writable = False
            with contextlib.suppress(OSError):
                draft.unlink()
