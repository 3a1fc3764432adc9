"""The CUDA operations beside the reference's, on the same slots, batch and weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.workers.backends.cuda.device import open_device
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import pack
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.backends.reference.ops import Parameters, ReferenceOps
from lockstep.workers.batch import Batch
from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.specs.model import Mixture, ModelSpec
from lockstep.workers.watch import Watch

LLAMA_LIKE = ModelSpec(
    family="llama",
    vocab_size=301,
    hidden_size=1096,
    num_layers=2,
    num_heads=9,
    num_kv_heads=3,
    head_size=80,
    mlp_size=2090,
    max_positions=96,
    norm="rms",
    norm_eps=1e-5,
    activation="silu",
    gated_mlp=True,
    tied_embeddings=False,
    biased=frozenset(),
    rope_frequencies=tuple(10_000 ** (-index / 40) for index in range(40)),
)
GPT2_LIKE = replace(
    LLAMA_LIKE,
    family="gpt2",
    num_kv_heads=9,
    head_size=64,
    norm="layer",
    activation="gelu_tanh",
    gated_mlp=False,
    rope_frequencies=None,
)

GEMMA_LIKE = replace(
    LLAMA_LIKE,
    family="gemma3_text",
    num_layers=3,
    windows=(None, 7, 7),
    window_rope_frequencies=tuple(100 ** (-index / 40) for index in range(40)),
    embedding_scale=1.5,
    head_norms=True,
    score_divisor=50,
    score_cap=3.0,
)
NEOX_LIKE = replace(GPT2_LIKE, family="gpt_neox", activation="gelu", rope_frequencies=(1.0, 0.3, 0.1, 0.03, 0.01))
MIXTRAL_LIKE = replace(LLAMA_LIKE, family="mixtral", hidden_size=72, mixture=Mixture(5, 2, 80, True, (0, 1)))

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""A few roundings of a value near 1."""


def agree(found: Tensor, expected: Tensor) -> float:
    """Raise unless they are as close as `found`'s type allows. Returns the largest difference."""
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)
    return float((found.float() - expected.float()).abs().max())


def make_context(spec: ModelSpec, placement: Placement | None = None, **options: Any) -> RankContext:
    config = replace(WorkerConfig(ModelSource(""), spec.max_positions, backend="cuda", max_num_seqs=4), **options)
    return RankContext(config, placement or Placement(threads=1), spec, Watch())


class Twins:
    """The second of two ranks, whose heads map to KV heads unevenly. Use it within `device.running()`."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, **options: Any) -> None:
        placement = Placement(rank=1, world_size=2, threads=1)
        self.context = context = make_context(spec, placement, device=device.type, **options)
        self.device, self._dtype = open_device(context), dtype
        self._random = torch.Generator().manual_seed(0)
        with self.device.running():
            self.slots, self.host_slots = DeviceSlots(context, device, Uploader(self.device)), HostSlots(context)
            self.cuda = CudaOps(context, self.slots, self.device.chip, dtype)
            self.reference = ReferenceOps(context, self.host_slots, device, dtype)
            self._fill_slots()

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.device.name, self._dtype)

    def parameters(self, *shape: int, biased: bool = False) -> Parameters:
        return Parameters(self.noise(*shape), self.noise(shape[0]) if biased else None)

    def begin_step(self, spans: dict[int, tuple[int, int]]) -> int:
        """Take each slot's first position and count as the batch, and return its number of rows."""
        starts, counts = np.array(list(spans.values()), np.int32).T
        self.reference.batch = Batch.of(np.array(list(spans), np.int32), starts, counts)
        words, layout = pack(self.reference.batch, self.cuda.plan)
        self.cuda.step = layout.view(torch.from_numpy(words).to(self.device.name))
        return layout.tokens

    def _fill_slots(self) -> None:
        random = np.random.default_rng(0)
        groups, slots, indexes = np.indices(self.slots.tables.shape).reshape(3, -1)
        edits = np.stack([groups, slots, indexes, 1 + random.permutation(len(slots))], 1).astype(np.int32)
        ids = random.integers(self.context.spec.vocab_size, size=self.host_slots.tokens.shape, dtype=np.int32)
        for kept in (self.slots, self.host_slots):
            for slot, tokens in enumerate(ids):
                kept.admit(Admission(slot, tokens, 1, SamplingParams(), None))
            kept.edit_tables(edits)
        self.cuda.allocate_cache(1 + len(slots))
        self.cuda.cache.fill_(torch.nan if self.cuda.cache_scales is None else 0x7F)
        self.reference.allocate_cache(1 + len(slots))
