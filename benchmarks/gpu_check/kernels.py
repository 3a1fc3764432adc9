"""Each kernel against the reference. A case raises if they differ, and returns the largest difference."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check import matmuls
from benchmarks.gpu_check.paged import PagedProblem
from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.sampling import compare_samples
from benchmarks.gpu_check.twins import GEMMA_LIKE, GPT2_LIKE, LLAMA_LIKE, NEOX_LIKE, Twins, agree
from lockstep.workers.backends.cuda.device import describe_chip
from lockstep.workers.backends.cuda.kernels.tiling import Heads, plan_attention
from lockstep.workers.loading.tensors import dequantize
from lockstep.workers.specs.model import ModelSpec

Case = Callable[[torch.device, torch.dtype], float]

RAGGED = [(0, 1), (0, 37), (700, 1), (250, 45), (15, 2), (127, 1), (128, 1), (381, 6)]
"""Decodes, with draft tokens and without, of which two are split; a prompt; and a chunk that starts within a block."""


def embedding(spec: ModelSpec, device: torch.device, dtype: torch.dtype, packed: bool = False) -> float:
    twins = Twins(spec, device, dtype)
    with twins.device.running():
        shard = twins.context.shard
        twins.begin_step({2: (44, 9), 0: (95, 1), 3: (0, 3)})
        coding = matmuls.Coding("int8", matmuls.in_groups(spec.hidden_size)) if packed else None
        weight = matmuls.random_weight(len(shard.vocab), spec.hidden_size, coding, spread=1)
        ours, theirs = twins.cuda.load_matrix(weight), twins.reference.load_matrix(dequantize(weight))
        learned = None if spec.rope_frequencies else twins.parameters(len(shard.positions), spec.hidden_size)
        return agree(twins.cuda.embed(ours, learned), twins.reference.embed(theirs, learned))


def norm(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> float:
    twins = Twins(spec, device, dtype)
    with twins.device.running():
        x, gains = twins.noise(3, spec.hidden_size) + 1, twins.parameters(spec.hidden_size, biased=spec.norm == "layer")
        return max(
            agree(found, expected)
            for residual in (None, twins.noise(*x.shape))
            for found, expected in zip(
                twins.cuda.add_norm(x, residual, gains), twins.reference.add_norm(x, residual, gains), strict=True
            )
        )


def activation(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> float:
    twins = Twins(spec, device, dtype)
    with twins.device.running():
        x = 3 * twins.noise(3, spec.mlp_size)
        return agree(twins.cuda.activate(x), twins.reference.activate(x))


def soft_cap(device: torch.device, dtype: torch.dtype) -> float:
    twins = Twins(GEMMA_LIKE, device, dtype)
    with twins.device.running():
        x = twins.noise(3, 1100) * torch.tensor([[0.1], [20], [5000]], dtype=dtype, device=device)
        return agree(twins.cuda.soft_cap(x.clone(), 30.0), twins.reference.soft_cap(x, 30.0))


def cached_attention(spec: ModelSpec, device: torch.device, dtype: torch.dtype, **options: Any) -> float:
    """Two steps through RoPE, the cache write and attention. The second reads what the first wrote."""
    twins, errors = Twins(spec, device, dtype, **options), []
    with twins.device.running():
        heads = twins.cuda.plan.heads
        norms = (twins.parameters(heads.size), twins.parameters(heads.size)) if spec.head_norms else None
        for spans in ({1: (0, 19), 3: (0, 1), 0: (0, 5)}, {0: (5, 1), 1: (19, 15), 2: (0, 2), 3: (1, 1)}):
            qkv = twins.noise(twins.begin_step(spans), (heads.queries + 2 * heads.kv) * heads.size)
            expected = twins.reference.attend(qkv, spec.num_layers - 1, norms)
            errors.append(agree(twins.cuda.attend(qkv, spec.num_layers - 1, norms), expected))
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
        for sound in (True, False):
            twins.slots.claim_digest(slots, 1400)
            twins.slots.guard(step)
            found = int(twins.slots.found_digest) % 2**64
            assert (found == twins.host_slots.digest_tables(slots, 1400)) == sound, f"the digest is {found:x}"
            assert bool((step == int(sound)).all()), "the step was " + ("voided" if sound else "let through")
            twins.slots.tables[0, 2, 1399] += 1
    return 0.0


_GROUPED = Heads(queries=8, kv=2, size=128, group=4)

CASES: dict[str, Case] = {
    "embedding": partial(embedding, LLAMA_LIKE),
    "embedding with learned positions": partial(embedding, GPT2_LIKE),
    "embedding from 8 bits, scaled": partial(embedding, GEMMA_LIKE, packed=True),
    "residual and RMS norm": partial(norm, LLAMA_LIKE),
    "residual and layer norm": partial(norm, GPT2_LIKE),
    "gated SiLU": partial(activation, LLAMA_LIKE),
    "GELU": partial(activation, GPT2_LIKE),
    "exact GELU": partial(activation, NEOX_LIKE),
    "ReLU": partial(activation, replace(GPT2_LIKE, activation="relu")),
    "soft cap of logits": soft_cap,
    "RoPE and cache write": partial(cached_attention, LLAMA_LIKE),
    "partial RoPE": partial(cached_attention, replace(NEOX_LIKE, num_heads=2, num_kv_heads=2)),
    "head norms, a window and its cache group": partial(cached_attention, GEMMA_LIKE),
    "cache write without RoPE": partial(cached_attention, GPT2_LIKE),
    "cache write in fp8": partial(cached_attention, GPT2_LIKE, kv_cache_dtype="fp8"),
    "attention, head size 128": partial(paged_attention, _GROUPED),
    "attention, head size 64, uneven": partial(paged_attention, Heads(5, 2, 64, group=3, skipped=1)),
    "attention, head size 256, soft cap": partial(paged_attention, Heads(2, 1, 256, group=2), soft_cap=3.0),
    "attention, sliding window": partial(paged_attention, _GROUPED, window=200),
    "attention, fp8 cache": partial(paged_attention, _GROUPED, fp8=True),
    "attention, batch-invariant": partial(paged_attention, _GROUPED, invariant=True),
    **matmuls.CASES,
    "table digest": table_digest,
    "sampling and logprobs": compare_samples,
}


def _checks(setting: Setting, dtype_name: str) -> Iterator[Check]:
    def measure(case: Case) -> Figures:
        return {"largest_difference": case(torch.device(setting.device), getattr(torch, dtype_name))}

    for name, case in CASES.items():
        yield Check(f"{name} ({dtype_name})", partial(measure, case))


checks_in_bfloat16 = partial(_checks, dtype_name="bfloat16")
checks_in_float16 = partial(_checks, dtype_name="float16")
