"""What `--quantization` costs and gains on a real model: perplexity, weight memory and decode speed."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.protocol.request import Request
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.hub import fetch_description, pin
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.sampling import SamplingParams

_TEXT = Path(__file__).parent / "texts" / "opticks.txt"
_MODES = (None, "int8", "int4")
_WINDOW = 1024
_PROMPT_TOKENS, _DECODED_TOKENS = 16, 48


def perplexity(group: LocalGroup, tokens: list[int], window: int) -> float:
    """Score windows that do not overlap, each from its second token on."""
    windows = [tokens[start : start + window] for start in range(0, len(tokens) - 1, window)]
    requests = [
        Request(f"window {index}", some, len(some), 0, SamplingParams(logprobs=0), [], score_from=1)
        for index, some in enumerate(windows)
    ]
    generations = group.generate(requests, timeout_s=3600)
    logprobs = [scored.logprob for generation in generations for scored in generation.logprobs]
    if len(logprobs) != sum(len(some) - 1 for some in windows):
        raise RuntimeError(f"scoring failed: {[generation.error for generation in generations]}")
    return math.exp(-statistics.fmean(logprobs))


def decode_rate(group: LocalGroup, prompt: list[int], name: str) -> float:
    """Return one greedy sequence's tokens a second, after its first."""
    request = Request(name, prompt, len(prompt), _DECODED_TOKENS, SamplingParams(temperature=0), [])
    first, *_, last = (time.perf_counter() for _ in group.stream([request]))
    return (_DECODED_TOKENS - 1) / (last - first)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=_TEXT)
    parser.add_argument("--tokens", type=int, default=4096, help="how many of the text's to score")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, help="of each rank; the default shares out the cores")
    parser.add_argument("--rounds", type=int, default=5, help="of decoding, of which the median counts")
    options = parser.parse_args(arguments)
    if options.tokens < 2 or options.rounds < 1:
        parser.error("--tokens must be 2 or more, and --rounds 1 or more")
    try:
        source, text = pin(options.model), options.text.read_text("utf-8-sig")
    except (ModelError, OSError) as error:
        parser.error(str(error))
    tokenizer = Tokenizer.from_file(str(fetch_description(source) / "tokenizer.json"))
    tokens = tokenizer.encode(text).ids[: options.tokens]
    worker = WorkerConfig(source, _WINDOW, max_num_seqs=8)

    with ExitStack() as stack:
        workers = [replace(worker, quantization=mode) for mode in _MODES]
        configs = [GroupConfig(each, options.ranks, threads_per_rank=options.threads) for each in workers]
        groups = [stack.enter_context(LocalGroup(config)) for config in configs]
        # The modes take turns, so that a noisy spell falls on all alike.
        rounds = [
            [decode_rate(group, tokens[:_PROMPT_TOKENS], f"round {turn}") for group in groups]
            for turn in range(options.rounds)
        ]
        rates = [statistics.median(some) for some in zip(*rounds, strict=True)]
        sizes = [sum(rank.weight_bytes or 0 for rank in group.status().ranks) / 2**20 for group in groups]
        scores = [perplexity(group, tokens, _WINDOW) for group in groups]

    print(f"{options.model} on {options.ranks} ranks, {len(tokens)} tokens of {options.text.name}")
    print(f"{'':10}{'perplexity':>20}{'weights, MiB':>18}{'tokens a second':>18}")
    for mode, score, size, rate in zip(_MODES, scores, sizes, rates, strict=True):
        figures = f"{score:11.3f}{score / scores[0] - 1:+9.2%}{size:11.1f}{size / sizes[0]:7.3f}"
        print(f"{mode or 'as stored':10}{figures}{rate:11.1f}{rate / rates[0]:6.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())
