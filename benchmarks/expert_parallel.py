"""Whole experts against sliced ones, on CPUs, with random weights. The two groups take turns.

The layers are Qwen3-30B-A3B's at half the width: 8 of 64 experts a token. A random router spreads the tokens about
evenly, and a trained one may not.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.protocol.request import Request
from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.protocol.sampling import SamplingParams

MODEL = {
    "model_type": "qwen3_moe",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
    "dtype": "bfloat16",
}
LOADS = {"decode, 1 client": (1, 1, 96), "decode, 16 clients": (16, 1, 24), "prefill, 512 tokens": (2, 512, 1)}
"""Clients, and the tokens of each one's prompt and reply."""


def tokens_per_second(group: LocalGroup, clients: int, prompt: int, output: int, seed: int) -> float:
    """Replies are sampled, so that they do not settle on one token and its experts."""
    prompts = np.random.default_rng([seed, clients]).integers(8192, size=(clients, prompt)).tolist()
    requests = [
        Request(f"{seed}-{clients}-{index}", tokens, prompt, output, SamplingParams(seed=seed * clients + index), [])
        for index, tokens in enumerate(prompts)
    ]
    began = time.perf_counter()
    group.generate(requests)
    return clients * (prompt + output - 1) / (time.perf_counter() - began)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_parallel", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="of which the median counts")
    options = parser.parse_args(arguments)
    with ExitStack() as stack:
        folder, groups = stack.enter_context(tempfile.TemporaryDirectory()), []
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        for expert_parallel in (False, True):
            source = ModelSource(folder, expert_parallel=expert_parallel)
            worker = WorkerConfig(source, 1024, load_format="dummy", kv_cache_memory_bytes=2**26)
            groups.append(stack.enter_context(LocalGroup(GroupConfig(worker, options.ranks))))
        print(f"{'tokens/s':22}{'sliced':>8}{'whole':>8}{'ratio':>8}  range")
        for name, load in LOADS.items():
            _, *rounds = (
                [tokens_per_second(each, *load, seed) for each in groups] for seed in range(1 + options.rounds)
            )
            sliced, whole = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(second / first for first, second in rounds)
            spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            print(f"{name:22}{sliced:8.0f}{whole:8.0f}{statistics.median(ratios):8.2f}  {spread}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
