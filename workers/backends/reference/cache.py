"""The reference back end's KV cache, which also defines how fp8 is scaled."""

import torch
from torch import Tensor

from lockstep.workers.backends.interface import RankContext

FP8_LARGEST_EXPONENT = 7
"""In fp8 a head of one token has a power of two for a scale, which brings its largest value to between 128 and 256."""
FP8_LEAST_SCALE = 2.0**-14
"""float16 holds no smaller power of two at full precision."""


class KvCache:
    """Holds [tokens, KV heads, head size] at each of its places, for the keys and the values of each layer."""

    def __init__(self, context: RankContext, num_blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        spec, config, self._dtype = context.spec, context.config, dtype
        shape = (spec.cache.depth, 2, num_blocks * config.block_size, len(context.shard.kv_heads))
        fp8 = config.kv_cache_dtype == "fp8"
        self._values = torch.empty((*shape, spec.head_size), dtype=torch.uint8 if fp8 else dtype, device=device)
        self._scales = torch.empty((*shape, 1), device=device) if fp8 else None

    def write(self, index: int, places: Tensor, keys: Tensor, values: Tensor) -> None:
        x = torch.stack([keys, values])
        if self._scales is None:
            self._values[index][:, places] = x.to(self._dtype)
            return
        largest = x.abs().amax(-1, keepdim=True)
        scales = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent - 1 - FP8_LARGEST_EXPONENT)
        scales = torch.where(largest.isfinite(), scales.clamp(min=FP8_LEAST_SCALE), torch.inf)
        self._scales[index][:, places] = scales
        self._values[index][:, places] = (x / scales).to(torch.float8_e4m3fn).view(torch.uint8)

    def read(self, index: int, places: Tensor) -> tuple[Tensor, Tensor]:
        x = self._values[index][:, places]
        if self._scales is not None:
            x = (x.view(torch.float8_e4m3fn).float() * self._scales[index][:, places]).to(self._dtype)
        return x[0], x[1]
