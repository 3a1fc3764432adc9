"""`--quantization`: a rank's slices of a float checkpoint, quantized as they are read."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lockstep.workers.errors import ModelError
from lockstep.workers.loading.shard_reader import ShardReader
from lockstep.workers.quantization.bit_packing import QWeight
from lockstep.workers.quantization.disk_cache import DiskCache
from lockstep.workers.quantization.params import SCALE_DTYPES, QuantParams
from lockstep.workers.quantization.rounding import quantize
from lockstep.workers.quantization.scheme import Scheme, own_scheme
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import DTYPES, Array, Weight, convert

_VALUES_AT_ONCE = 2**17
"""Few enough for the search's arrays to stay in a core's cache."""


class QuantizingReader:
    """A group that a shard's edge cuts is quantized whole on both sides, so the rank count changes no code."""

    def __init__(self, reader: ShardReader, slices: ModelSlices, mode: str, cache: DiskCache, threads: int = 1) -> None:
        self._reader, self._slices, self._mode, self._cache, self._threads = reader, slices, mode, cache, threads

    def read(self, role: str, layer: int = 0, expert: int = 0) -> Weight:
        part, scheme = self._slices[layer][role], own_scheme(self._mode, role)
        if part.inputs is None or not part.quantizable:
            return self._reader.read(role, layer, expert)
        (rows, columns), inputs = part.ranges, part.shape[1]
        size = scheme.group_size or inputs
        whole_groups = range(columns.start - columns.start % size, min(inputs, columns.stop + -columns.stop % size))
        values, bias, _ = self._reader.read(role, layer, expert, columns=whole_groups)
        name = f"{role}.{layer}.{expert}.rows{rows.start}-{rows.stop}.columns{columns.start}-{columns.stop}"
        if (found := self._cache.load(name, scheme, len(rows), columns)) is None:
            first = columns.start - whole_groups.start
            found = self._quantize(values, scheme, range(first, first + len(columns)))
            if not np.isfinite(found[1].scales).all():
                raise ModelError(f"layer {layer}'s {role} weight has values too large or not finite for {scheme.kind}")
            self._cache.save(name, *found)
        return Weight(found[0], bias, found[1])

    def _quantize(self, values: Array, scheme: Scheme, kept: range) -> tuple[QWeight, QuantParams]:
        groups, step = scheme.groups_of(kept), max(1, _VALUES_AT_ONCE // values.shape[1])
        qweight = np.empty((len(values), len(kept)), np.uint8)
        scales = np.empty((len(values), groups[-1] + 1), SCALE_DTYPES[scheme.kind])
        zeros = np.empty(scales.shape, np.uint8) if scheme.zero_points else None

        def fill(first: int) -> None:
            rows = slice(first, first + step)
            some, quant = quantize(convert(values[rows], DTYPES["float32"]), scheme)
            qweight[rows], scales[rows] = some[:, kept.start : kept.stop], quant.scales
            if zeros is not None:
                zeros[rows] = quant.zero_points()

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(fill, range(0, len(values), step)))
        return qweight, QuantParams(scheme.kind, scales, zeros, groups)
