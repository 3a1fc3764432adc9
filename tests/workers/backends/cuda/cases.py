"""Each kernel against the reference. A case raises if they differ, and returns the largest difference."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lockstep.workers.backends.cuda.device import describe_chip
from lockstep.workers.backends.cuda.kernels.tiling import plan_attention
from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.rope import Rope
from lockstep.workers.ops.attention import Heads
from lockstep.workers.ops.elementwise import activate, soft_cap
from lockstep.workers.ops.linear import Table, embed
from lockstep.workers.ops.norm import Norm, add_norm
from lockstep.workers.protocol.block_tables import NULL_BLOCK
from lockstep.workers.protocol.tuning import ANY
from lockstep.workers.weights import dequantize
from tests.workers.backends.cuda import matmul_cases as matmuls
from tests.workers.backends.cuda.paged import PagedProblem
from tests.workers.backends.cuda.sampling_cases import compare_samples
from tests.workers.backends.cuda.twins import GPT2_HEADS, LLAMA_HEADS, LLAMA_LIKE, RMS, Twins, agree, model_of

Case = Callable[[torch.device, torch.dtype], float]

RAGGED = [(0, 1), (0, 37), (700, 1), (250, 45), (15, 2), (127, 1), (128, 1), (381, 6)]
"""Decodes, with draft tokens and without, of which two are split; a prompt; and a chunk that starts within a block."""


def embedding(device, dtype, *, learned=False, packed=False, scale=1.0):
    twins, width, held, positions = Twins(LLAMA_LIKE, device, dtype), 1096, range(152, 301), range(48, 96)
    coding = matmuls.Coding("int8", matmuls.in_groups(width)) if packed else None
    weight = matmuls.random_weight(len(held), width, coding, spread=1)
    of_positions = matmuls.random_weight(len(positions), width, None, seed=1, spread=1)
    with twins.device.running():
        twins.begin_step({2: (44, 9), 0: (95, 1), 3: (0, 3)})
        found, expected = (
            ops.run(
                embed,
                Table(ops.load_matrix(table, embed), held),
                scale,
                Table(ops.load_matrix(of_positions, embed), positions) if learned else None,
            )
            for ops, table in ((twins.cuda, weight), (twins.reference, dequantize(weight)))
        )
        return agree(found, expected)


def norm(centred, device, dtype):
    twins, width = Twins(LLAMA_LIKE, device, dtype), 1096
    with twins.device.running():
        x = twins.noise(3, width) + 1
        how = Norm(twins.noise(width).float(), twins.noise(width).float() if centred else None, 1e-5, centred)
        return max(twins.compare(add_norm, x, residual, how) for residual in (None, twins.noise(*x.shape)))


def activation(name, gated, device, dtype):
    twins = Twins(LLAMA_LIKE, device, dtype)
    with twins.device.running():
        return twins.compare(activate, 3 * twins.noise(3, 2090), name, gated)


def capped_logits(device, dtype):
    twins = Twins(LLAMA_LIKE, device, dtype)
    with twins.device.running():
        x = twins.noise(3, 1100) * torch.tensor([[0.1], [20], [5000]], dtype=dtype, device=device)
        return twins.compare(soft_cap, x, 30.0)


def cached_attention(mixers, device, dtype, **options):
    """Two steps through the last layer's RoPE, cache write and attention. The second reads what the first wrote."""
    twins, errors = Twins(model_of(*mixers), device, dtype, **options), []
    with twins.device.running():
        ours, theirs = twins.attention_calls
        for spans in ({1: (0, 19), 3: (0, 1), 0: (0, 5)}, {0: (5, 1), 1: (19, 15), 2: (0, 2), 3: (1, 1)}):
            qkv = twins.noise(twins.begin_step(spans), *ours.widths)
            expected = theirs.run(twins.reference, qkv)
            errors.append(agree(ours.run(twins.cuda, qkv), expected))
    return max(errors)


def flash_attention(mixers, device, dtype, **options):
    """Prefills with a short one between them, beside decodes. The second step's have a past."""
    twins, errors = Twins(model_of(*mixers), device, dtype, tuning={ANY: {"flash_from_rows": 1}}, **options), []
    with twins.device.running():
        ours, theirs = twins.attention_calls
        for spans in ({2: (0, 1), 1: (0, 37), 3: (0, 3), 0: (0, 12)}, {3: (3, 1), 0: (12, 10), 1: (37, 30), 2: (1, 1)}):
            qkv = twins.noise(twins.begin_step(spans), *ours.widths)
            expected = theirs.run(twins.reference, qkv)
            errors.append(agree(ours.run(twins.cuda, qkv), expected))
    return max(errors)


def paged_attention(
    heads: Heads, device: torch.device, dtype: torch.dtype, invariant: bool = False, **options: Any
) -> float:
    plan = plan_attention(heads, dtype.itemsize, describe_chip(device), invariant)
    problem = PagedProblem(plan, RAGGED, device, dtype, **options)
    return agree(problem.run(), problem.expected())


def table_digest(device: torch.device, dtype: torch.dtype) -> float:
    """The device's digest is the host's, and one wrong entry voids the step."""
    twins = Twins(replace(LLAMA_LIKE, max_positions=1500), device, dtype, block_size=1)
    with twins.device.running():
        slots, step = np.array([3, 0, 2], np.int32), torch.ones(2000, dtype=torch.int32, device=device)
        past_the_step = np.array(
            [(0, slot, index, NULL_BLOCK) for slot in slots for index in range(1400, 1500)], np.int32
        )
        for kept in (twins.slots, twins.host_slots):
            kept.edit_tables(past_the_step)
        for sound in (True, False):
            twins.slots.claim_digest(slots, 1400)
            twins.slots.guard(step)
            found = int(twins.slots.found_digest) % 2**64
            assert (found == twins.host_slots.digest_tables(slots, 1400)) == sound, f"the digest is {found:x}"
            assert bool((step == int(sound)).all()), "the step was " + ("voided" if sound else "let through")
            twins.slots.tables[0, 2, 1399] += 1
    return 0.0


_GROUPED = Heads(queries=8, kv=2, size=128, group=4)

_EVEN = replace(LLAMA_HEADS, num_heads=12, num_kv_heads=4)
_GEMMA = replace(LLAMA_HEADS, head_norm=RMS, score_scale=50**-0.5, score_cap=3.0)
_GEMMA_WINDOW = replace(_GEMMA, window=7, rope=Rope(tuple(100 ** (-index / 40) for index in range(40))))

CASES: dict[str, Case] = {
    "embedding": embedding,
    "embedding with learned positions": partial(embedding, learned=True),
    "embedding from 8 bits, scaled": partial(embedding, packed=True, scale=1.5),
    "residual and RMS norm": partial(norm, False),
    "residual and layer norm": partial(norm, True),
    "gated SiLU": partial(activation, "silu", True),
    "GELU": partial(activation, "gelu_tanh", False),
    "exact GELU": partial(activation, "gelu", False),
    "ReLU": partial(activation, "relu", False),
    "soft cap of logits": capped_logits,
    "RoPE and cache write": partial(cached_attention, [LLAMA_HEADS] * 2),
    "partial RoPE": partial(cached_attention, [Attention(2, 2, 64, Rope((1.0, 0.3, 0.1, 0.03, 0.01)))] * 2),
    "head norms, a window and its cache group": partial(cached_attention, [_GEMMA, _GEMMA_WINDOW, _GEMMA_WINDOW]),
    "cache write without RoPE": partial(cached_attention, [GPT2_HEADS] * 2),
    "cache write in fp8": partial(cached_attention, [GPT2_HEADS] * 2, kv_cache_dtype="fp8"),
    "attention, head size 128": partial(paged_attention, _GROUPED),
    "attention, head size 64, uneven": partial(paged_attention, Heads(5, 2, 64, group=3, skipped=1)),
    "attention, head size 256, soft cap": partial(paged_attention, Heads(2, 1, 256, group=2), soft_cap=3.0),
    "attention, head size 512": partial(paged_attention, Heads(2, 1, 512, group=2)),
    "attention, sliding window": partial(paged_attention, _GROUPED, window=200),
    "attention, fp8 cache": partial(paged_attention, _GROUPED, fp8=True),
    "attention, batch-invariant": partial(paged_attention, _GROUPED, invariant=True),
    "flash attention": partial(flash_attention, [_EVEN]),
    "flash attention, a window and an fp8 cache": partial(
        flash_attention, [Attention(8, 4, 64, window=7, score_scale=0.2)], kv_cache_dtype="fp8"
    ),
    **matmuls.CASES,
    "table digest": table_digest,
    "sampling and logprobs": compare_samples,
}
