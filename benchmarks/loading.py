"""Each rank's peak memory and time while it loads a random Llama of 3 billion parameters. It needs Linux.

A rank's interpreter is what it holds once it has imported and compiled everything, before it opens the checkpoint.
Mapped pages of the checkpoint count towards its peak.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import save_file

from benchmarks.memory import memory_bytes
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.checkpoint import INDEX_FILE
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.loading.hub import pin
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.rank.runner import Runner
from lockstep.workers.specs.families import FAMILIES, read_spec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.watch import Watch

_LLAMA_3B = {
    "model_type": "llama",
    "dtype": "float16",
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


class Load(NamedTuple):
    interpreter_bytes: int
    shard_bytes: int
    peak_bytes: int
    cpu_s: float


def save_random_llama(folder: Path, config: dict[str, object]) -> None:
    """Write a file for each role, so that this process never holds the model either."""
    (folder / "config.json").write_text(json.dumps(config))
    spec, family = read_spec(folder), FAMILIES["llama"]
    files: dict[str, str] = {}
    weights, slices = DummyWeights(spec, Shard()), ModelSlices(spec, Shard())
    for role in slices[0]:
        tensors = {
            f"{family.names(role, layer)[0]}.weight": weights.read(role, layer).values
            for other, layer, _ in slices
            if other == role
        }
        save_file(tensors, folder / f"{role}.safetensors")
        files |= dict.fromkeys(tensors, f"{role}.safetensors")
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))


def load(config: WorkerConfig, placement: Placement) -> Load:
    Runner.warm(config)
    os.environ["XDG_CACHE_HOME"] = config.model.name  # Quantized shards go when the checkpoint does.
    interpreter_bytes, began = memory_bytes("VmRSS"), time.process_time()
    backend = Runner(config, placement, Watch()).backend
    backend.close()
    return Load(interpreter_bytes, backend.weight_bytes, memory_bytes("VmHWM"), time.process_time() - began)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--quantization", choices=["int8", "int4"], help="load twice: the second finds the cache")
    parser.add_argument("--folder", help="where the 6 GiB checkpoint goes for the while; it should not be in memory")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        save_random_llama(Path(folder), _LLAMA_3B)
        config = WorkerConfig(pin(folder), 2048, quantization=options.quantization)
        placements = [Placement(rank, options.ranks, ranks_on_host=options.ranks) for rank in range(options.ranks)]
        print(f"{'MiB':>8}{'interpreter':>13}{'shard':>8}{'peak':>8}{'(peak - interpreter) / shard':>30}{'CPU s':>8}")
        for _ in range(2 if options.quantization else 1):
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(options.ranks, context, max_tasks_per_child=1) as pool:
                for rank, each in enumerate(pool.map(load, [config] * options.ranks, placements)):
                    sizes = f"{each.interpreter_bytes >> 20:13}{each.shard_bytes >> 20:8}{each.peak_bytes >> 20:8}"
                    ratio = (each.peak_bytes - each.interpreter_bytes) / each.shard_bytes
                    print(f"{f'rank {rank}':>8}{sizes}{ratio:30.2f}{each.cpu_s:8.1f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
