"""Throughput and latency of any OpenAI-compatible server, through streamed completions.

    python -m benchmarks.serving --url http://127.0.0.1:8000 single batch
    python -m benchmarks.serving --url http://127.0.0.1:8000 batch --requests 200 --clients 200 --rate 5

Prompts are random token ids, so their lengths are exact without a tokenizer, and no run finds an earlier one's in
a prefix cache. The client often shares the server's cores, so while a reply streams it only notes the time.
"""

import argparse
import asyncio
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

PERCENTILES = (50, 90, 99)
_PROMPT_IDS = range(1000, 30_000)
"""Ordinary tokens in the vocabularies of all common models."""

Figures = dict[str, float]


class BenchmarkError(Exception):
    """The server did not do the work that was asked of it, so there is nothing to time."""


@dataclass(frozen=True)
class Workload:
    clients: int = 1
    """The most requests in flight."""
    requests: int = 1
    input_tokens: int = 32
    output_tokens: int = 32
    shared_tokens: int = 0
    """A prefix that all of a run's prompts have before their `input_tokens`."""
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    rate: float | None = None
    """Requests a second, arriving at random. With None, a client sends its next request as its last one ends."""


WORKLOADS = {
    "single": Workload(clients=1, requests=3, input_tokens=32, output_tokens=128),
    "batch": Workload(
        clients=16, requests=32, input_tokens=64, output_tokens=96, temperature=0.7, top_p=0.95, top_k=40
    ),
    "prefill": Workload(clients=4, requests=4, input_tokens=1024, output_tokens=16),
    "prefix": Workload(clients=8, requests=16, input_tokens=32, output_tokens=32, shared_tokens=768),
}


@dataclass(frozen=True)
class Reply:
    began_at: float
    token_times: list[float]
    """When each chunk of the output came."""
    input_tokens: int
    output_tokens: int


def read_reply(began_at: float, arrivals: list[tuple[float, bytes]], workload: Workload) -> Reply:
    """Parse a stream from the pieces in which it came, and refuse it unless it is whole."""
    times: list[float] = []
    usage, unfinished = None, b""
    for at, piece in arrivals:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                continue
            event = json.loads(data)
            if event.get("error"):
                raise BenchmarkError(f"a stream ended in an error: {event['error']}")
            usage = event.get("usage") or usage
            # Some servers send the finish reason in a chunk of its own, which holds no token.
            for choice in event.get("choices") or []:
                if choice.get("text") or not choice.get("finish_reason") or not times:
                    times.append(at)
    if not usage or not times:
        raise BenchmarkError("a stream ended without its output or its usage")
    if usage["completion_tokens"] != workload.output_tokens:
        raise BenchmarkError(
            f"a reply has {usage['completion_tokens']} tokens, not {workload.output_tokens}: the server must honour "
            "ignore_eos, and have a context long enough"
        )
    return Reply(began_at, times, usage["prompt_tokens"], usage["completion_tokens"])


def summarize(replies: Sequence[Reply], duration_s: float) -> Figures:
    figures = {
        "duration_s": duration_s,
        "requests_per_s": len(replies) / duration_s,
        "input_tokens_per_s": sum(reply.input_tokens for reply in replies) / duration_s,
        "output_tokens_per_s": sum(reply.output_tokens for reply in replies) / duration_s,
    }
    latencies = {
        "ttft": [reply.token_times[0] - reply.began_at for reply in replies],
        "inter_token": [later - earlier for reply in replies for earlier, later in pairwise(reply.token_times)],
    }
    for name, seconds in latencies.items():
        if seconds:
            figures |= {f"{name}_p{rank}_ms": 1000 * float(np.percentile(seconds, rank)) for rank in PERCENTILES}
    return figures


def median_of(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0] if all(name in run for run in runs)}


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, chance: random.Random) -> None:
        self._session, self._url, self._model, self._chance = session, url, model, chance

    async def run(self, workload: Workload) -> Figures:
        shared = self._chance.choices(_PROMPT_IDS, k=workload.shared_tokens)
        bodies = [self._body(shared, workload) for _ in range(workload.requests)]
        gaps = (self._chance.expovariate(workload.rate) if workload.rate else 0.0 for _ in bodies[1:])
        clients, started_at = asyncio.Semaphore(workload.clients), time.perf_counter()

        async def send(body: bytes, due_at: float) -> tuple[float, list[tuple[float, bytes]]]:
            if workload.rate:
                await asyncio.sleep(due_at - time.perf_counter())
            async with clients:
                # An arrival that waits for a client is late because of the server, so that wait counts.
                return due_at if workload.rate else time.perf_counter(), await self._stream(body)

        tasks = [asyncio.create_task(task) for task in map(send, bodies, accumulate(gaps, initial=started_at))]
        try:
            streams = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        duration_s = time.perf_counter() - started_at
        return summarize([read_reply(*stream, workload) for stream in streams], duration_s)

    def _body(self, shared: list[int], workload: Workload) -> bytes:
        body = {
            "model": self._model,
            "prompt": shared + self._chance.choices(_PROMPT_IDS, k=workload.input_tokens),
            "max_tokens": workload.output_tokens,
            "temperature": workload.temperature,
            "top_p": workload.top_p,
            "top_k": workload.top_k,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps({name: value for name, value in body.items() if value is not None}).encode()

    async def _stream(self, body: bytes) -> list[tuple[float, bytes]]:
        async with self._session.post(f"{self._url}/completions", data=body) as response:
            await _require_success(response)
            return [(time.perf_counter(), piece) async for piece in response.content.iter_any()]


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise BenchmarkError(f"{response.url} answered {response.status}: {(await response.text())[:500]}")


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url}/models") as response:
        await _require_success(response)
        return str(json.loads(await response.read())["data"][0]["id"])


async def benchmark(options: argparse.Namespace) -> dict[str, Any]:
    """Run each workload, printing its line as it ends, and return the report."""
    url = options.url.rstrip("/").removesuffix("/v1") + "/v1"
    headers = {"Content-Type": "application/json"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    timeout = aiohttp.ClientTimeout(sock_connect=options.timeout, sock_read=options.timeout)
    # Servers drop idle connections, some after every stream, and a request that met one would fail the run.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
        model = options.model or await _first_model(session, url)
        client, results = Client(session, url, model, random.Random(options.seed)), {}
        for name, workload in chosen_workloads(options).items():
            await client.run(replace(workload, requests=1, input_tokens=8, shared_tokens=0, output_tokens=2))
            runs = [await client.run(workload) for _ in range(options.repeats)]
            median = median_of(runs)
            results[name] = {"workload": asdict(workload), "median": median, "runs": runs}
            print(describe(name, median), flush=True)
    return {"url": url, "model": model, "workloads": results}


def describe(name: str, figures: Figures) -> str:
    parts = [
        f"{name:8}{figures['output_tokens_per_s']:9.1f} output tokens/s {figures['requests_per_s']:7.2f} requests/s"
    ]
    for latency, label in (("ttft", "TTFT"), ("inter_token", "inter-token")):
        if f"{latency}_p50_ms" in figures:
            values = " ".join(f"p{rank} {figures[f'{latency}_p{rank}_ms']:.1f}" for rank in PERCENTILES)
            parts.append(f"{label} ms {values}")
    return " | ".join(parts)


def chosen_workloads(options: argparse.Namespace) -> dict[str, Workload]:
    """Sizes that are given change the named workloads, or make one of their own if none is named."""
    given = {field.name: value for field in fields(Workload) if (value := getattr(options, field.name)) is not None}
    if given and not options.workloads:
        unlimited = {"clients": given.get("requests", 1)} if options.rate else {}
        return {"custom": Workload(**unlimited | given)}
    return {name: replace(WORKLOADS[name], **given) for name in options.workloads or WORKLOADS}


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--url", required=True, help="the server, with or without /v1")
    parser.add_argument("--api-key")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each workload; the median is reported")
    parser.add_argument("--seed", type=int, help="repeat the prompts and arrivals of another benchmark")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds that a server may be silent")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every run's figures here")
    sizes = parser.add_argument_group("a custom workload, or changes to the named ones")
    sizes.add_argument("--clients", type=int, help="the most requests in flight")
    for flag in ("--requests", "--input-tokens", "--output-tokens", "--top-k"):
        sizes.add_argument(flag, type=int)
    for flag in ("--temperature", "--top-p"):
        sizes.add_argument(flag, type=float)
    sizes.add_argument("--shared-tokens", type=int, help="a common prefix before each prompt's input tokens")
    sizes.add_argument("--rate", type=float, help="requests a second, as Poisson arrivals")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {', '.join(sorted(unknown))}; these exist: {', '.join(WORKLOADS)}")
    for name in ("repeats", "timeout", "clients", "requests", "input_tokens", "output_tokens", "rate"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {value}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    try:
        report = asyncio.run(benchmark(options))
    except (BenchmarkError, aiohttp.ClientError, TimeoutError, json.JSONDecodeError) as error:
        print(f"the benchmark of {options.url} failed: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
