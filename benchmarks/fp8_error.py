"""How far FP8 moves a real model's logprobs from float32, computed by the definitions on a CPU.

python -m benchmarks.fp8_error [MODEL]

A GPU's FP8 products also round the rows that they multiply. Here the reference back end rounds them in the same way.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.protocol.request import Request
from lockstep.workers.backends.interface import Backend
from lockstep.workers.backends.reference.ops import ReferenceOps
from lockstep.workers.loading.hub import fetch_description, pin
from lockstep.workers.ops.kv_cache import FP8_LARGEST_EXPONENT
from lockstep.workers.ops.linear import linear
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import LoadProgress
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.rank.runner import Runner

_TEXT = Path(__file__).parent / "texts" / "opticks.txt"
_TOKENS = 1024


class RoundingRunner(Runner):
    def _load_backend(self, report: Callable[[LoadProgress], None]) -> Backend:
        run = ReferenceOps.run

        def run_rounded(ops: ReferenceOps, operation: Any, *arguments: Any) -> Any:
            if operation is linear and getattr(arguments[1].weight, "kind", None) == "fp8":
                x, matrix = arguments
                scales = torch.exp2(x.abs().amax(1, keepdim=True).log2().floor() - FP8_LARGEST_EXPONENT)
                arguments = (x / scales).to(torch.float8_e4m3fn).to(x.dtype) * scales, matrix
            return run(ops, operation, *arguments)

        ReferenceOps.run = run_rounded  # type: ignore[assignment, method-assign]
        return super()._load_backend(report)


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    source = pin(model)
    tokenizer = Tokenizer.from_file(str(fetch_description(source) / "tokenizer.json"))
    tokens = tokenizer.encode(_TEXT.read_text("utf-8")).ids[:_TOKENS]

    def score(**options: Any) -> NDArray[np.float64]:
        request = Request("text", tokens, len(tokens), 0, SamplingParams(logprobs=0), [], score_from=1)
        worker = WorkerConfig(source, _TOKENS, backend="reference", dtype="float32", max_num_seqs=1, **options)
        with LocalGroup(GroupConfig(worker)) as group:
            return np.array([each.logprob for each in group.generate([request], timeout_s=3600)[0].logprobs])

    exact, rounding = score(), f"benchmarks.fp8_error:{RoundingRunner.__name__}"
    for name, options in (("weights", {}), ("weights and rows", {"runner_cls": rounding})):
        moved = score(quantization="fp8", **options) - exact
        errors, perplexity = abs(moved), np.expm1(-moved.mean())
        print(f"{name:17} mean {errors.mean():.3f}, most {errors.max():.2f}, perplexity {perplexity:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
