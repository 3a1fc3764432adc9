"""The flags of `lockstep bench`, which are those of `vllm bench serve`."""

import argparse
import math
from pathlib import Path

from lockstep.deploy.commands.flag_types import count, number_within, seconds

LATENCIES = ("ttft", "tpot", "itl", "e2el")


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=["serve"], help=argparse.SUPPRESS)
    add = parser.add_argument_group("the server").add_argument
    add("--base-url", "--url", metavar="URL", help="The default is made of --host and --port.")
    add("--host", default="127.0.0.1", help="[%(default)s]")
    add("--port", type=count, default=8000, help="[%(default)s]")
    add("--backend", choices=["openai", "vllm", "openai-chat"], default="openai", help="[%(default)s]")
    add("--endpoint", metavar="PATH", help="The default is /v1/completions, or /v1/chat/completions for openai-chat.")
    add("--model", metavar="NAME", help="The default is the server's first.")
    add("--served-model-name", metavar="NAME", help="Outranks --model.")
    add("--api-key", metavar="KEY", help="Also read from LOCKSTEP_API_KEY or VLLM_API_KEY.")
    add("--timeout", type=seconds, default=600.0, metavar="S", help="How long the server may be silent. [600]")

    add = parser.add_argument_group("the requests").add_argument
    add("--dataset-name", choices=["random"], default="random")
    add("--num-prompts", type=count, default=1000, metavar="N", help="[%(default)s]")
    add("--random-input-len", type=count, default=1024, metavar="N", help="[%(default)s]")
    add("--random-output-len", type=count, default=128, metavar="N", help="[%(default)s]")
    add("--random-prefix-len", type=_count_or_zero, default=0, metavar="N", help="Tokens that all prompts begin with.")
    text = "How far lengths vary either way, as a part of the length. [0]"
    add("--random-range-ratio", type=number_within(0, 1, with_low=True), default=0.0, metavar="X", help=text)
    add("--temperature", type=number_within(0, math.inf, with_low=True), default=0.0, metavar="X", help="[0]")
    add("--top-p", type=number_within(0, 1, with_high=True), metavar="X")
    add("--top-k", type=count, metavar="N")
    add("--seed", type=int, help="Repeats another run's prompts, which the server may then have cached.")

    add = parser.add_argument_group("the load; several values make a sweep, which is drawn").add_argument
    add("--max-concurrency", type=count, nargs="+", default=[None], metavar="N", help="The default is no limit.")
    rate = number_within(0, math.inf, with_high=True)
    add("--request-rate", type=rate, nargs="+", default=[math.inf], metavar="X", help="Arrivals a second. [inf]")
    text = "1 is Poisson. Less is burstier, and more is steadier. [1]"
    add("--burstiness", type=number_within(0, math.inf), default=1.0, metavar="X", help=text)
    add("--num-warmups", type=_count_or_zero, default=0, metavar="N", help="Requests to send first, untimed. [0]")

    add = parser.add_argument_group("the report").add_argument
    text = "Also count the requests a second that keep to limits, such as ttft:500 tpot:50."
    add("--goodput", type=_limit, nargs="+", default=[], metavar="NAME:MS", help=text)
    add("--metric-percentiles", type=_percentiles, default=[99.0], metavar="P,P", help="[99]")
    add("--save-result", action="store_true", help="Write the figures as JSON, under vLLM's names.")
    add("--result-dir", type=Path, default=Path(), metavar="FOLDER")
    add("--result-filename", metavar="NAME")

    for flag in ("--ignore-eos", "--trust-remote-code", "--disable-tqdm"):  # Each holds already, or is not needed.
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in ("--tokenizer", "--percentile-metrics"):
        parser.add_argument(flag, help=argparse.SUPPRESS)


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def _percentiles(text: str) -> list[float]:
    return list(map(number_within(0, 100, with_low=True, with_high=True), text.split(",")))


def _limit(text: str) -> tuple[str, float]:
    name, _, milliseconds = text.partition(":")
    if name not in ("ttft", "tpot", "e2el"):
        raise argparse.ArgumentTypeError(f"it must be ttft, tpot or e2el, a colon and milliseconds, not {text!r}")
    return name, number_within(0, math.inf)(milliseconds)
