"""What this CPU's vector unit is like."""

import platform
import sys

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))
_WIDE = "+avx512f" in _FEATURES

VECTOR_UNIT = "AVX-512" if _WIDE else "AVX2" if "+avx2" in _FEATURES else "128-bit vectors"

CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
"""Whether float16 has instructions of its own. Without them it is stored as float32."""

MULTIPLIES_PAIRS = ("+avx512bw" if _WIDE else "+avx2") in _FEATURES
"""Whether one instruction multiplies two pairs of 16-bit integers in each lane and adds the products."""

HAS_AMX = {"+amx-tile", "+amx-int8", "+avx512bw"} <= _FEATURES and sys.platform == "linux"
"""Whether it multiplies tiles of bytes. See `amx`."""

_ZEN_5 = {"+avx512vnni", "+avx512vp2intersect", "+sse4a"} <= _FEATURES

FOLDS_PRODUCTS = _ZEN_5
"""Whether two vector adders sit idle beside the two multipliers, so that `pairs` gains by folding."""

STREAMS_PAST_CACHES = _ZEN_5
"""Whether a non-temporal prefetch is known to be no slower. It leaves the last-level cache to everything else."""

READS_ABREAST = "+sse4a" in _FEATURES and not _WIDE
"""Whether memory is known to come faster in several streams that the hardware prefetches, as on AMD Zen 3."""

PANEL_COLUMNS = 32 if _WIDE else 16
TILE_ROWS, QUANTIZED_TILE_ROWS = (8, 8) if _WIDE else (6, 4)
"""The most rows that pass over a panel at once. Their sums must leave the registers that unpacking takes."""
