"""Cache values to and from fp8 (e4m3), which is held as bytes, as Triton has no such type below sm_89."""

import triton.language as tl

from lockstep.workers.backends.cuda.kernels.jit import jit
from lockstep.workers.ops.kv_cache import FP8_LARGEST_EXPONENT, FP8_LEAST_SCALE

_SHRINK = tl.constexpr(2.0**-FP8_LARGEST_EXPONENT)
_LEAST_SCALE = tl.constexpr(FP8_LEAST_SCALE)


@jit
def scale_of(heads: tl.tensor) -> tl.tensor:
    """Return [heads, 1] for float32 [heads, values]: each head's scale, which is finite only if the head is."""
    exponent = tl.max(heads.to(tl.int32, bitcast=True) & 0x7F800000, 1, keep_dims=True)
    return tl.maximum(exponent.to(tl.float32, bitcast=True) * _SHRINK, _LEAST_SCALE)


@jit
def to_cache(x: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Return `x` as `cache` holds it. For fp8 that is the nearest even value, and 448 at most."""
    if cache.dtype.element_ty == tl.uint8:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
        normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Floats near 2**14 are 2**-9 apart, as are fp8's subnormals, so the addition does the rounding.
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        x = (tl.where(size < 0x3C800000, subnormal, normal) | ((bits >> 24) & 0x80)).to(tl.uint8)
    return x


@jit
def from_cache(x: tl.tensor, DTYPE: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.uint8:
        if NATIVE_FP8:
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # In a float16's fields the same bits mean 256 times less, subnormals included.
            bits = x.to(tl.uint16)
            x = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
    return x.to(DTYPE)
