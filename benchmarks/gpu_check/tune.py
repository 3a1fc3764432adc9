"""`lockstep tune` at Llama-3.1-8B's shape, for a machine that lacks the server's libraries.

python -m benchmarks.gpu_check.tune [--quantization MODE] [CHOICE ...]
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.workloads import SCALES
from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.tuning.search import NAMES, Search

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization")
    parser.add_argument("choices", nargs="*", default=NAMES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SCALES["cuda"].config))
        options = {"max_num_batched_tokens": 8192, "quantization": arguments.quantization}
        config = WorkerConfig(ModelSource(folder), 8192, device="cuda", backend="cuda", **options)
        print(Search(config, 1, partial(print, flush=True)).run(arguments.choices))
