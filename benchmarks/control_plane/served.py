"""A real server, with its actors, channels, digests, tokenizer and HTTP, streaming to many clients at once."""

import asyncio
import os
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.control_plane.device import RUNNER, STEP_VARIABLE
from tests.server import Server, wait_for

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Service(NamedTuple):
    idle_share: float
    """Of the devices' time."""
    tokens_per_s: float
    """As the clients received them."""
    tokens_a_chunk: float
    cores: dict[str, float]
    """The CPU time of each kind of process, for each second."""


class _Reading(NamedTuple):
    at: float
    steps: int
    tokens: int
    chunks: int
    cpu_s: dict[str, float]


class _Listener:
    """One client. It counts tokens from the usage that each chunk carries."""

    tokens = chunks = 0

    async def listen(self, session: aiohttp.ClientSession, url: str, number: int, max_tokens: int) -> None:
        body = {"prompt": [1000 + number] * 32, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            async for piece in response.content.iter_any():
                self.chunks += piece.count(b"data: ")
                count, comma, _ = piece.rpartition(b'"completion_tokens":')[2].partition(b",")
                if comma and count.isdigit():
                    self.tokens = int(count)
        raise RuntimeError("a stream ended before the measurement did")


def measure(model: Path, *, ranks: int, stages: int, streams: int, step_s: float, duration_s: float) -> Service:
    flags = ["--tokenizer", TOKENIZER, "--load-format", "dummy", "--runner-cls", RUNNER, "--device", "cpu"]
    flags += ["-tp", str(ranks), "-pp", str(stages), "--max-num-seqs", str(streams), "--max-num-batched-tokens", "8192"]
    with Server(str(model), *flags, environment=os.environ | {STEP_VARIABLE: str(step_s)}) as server:
        first, last = asyncio.run(_read_twice(server, streams, duration_s))
    elapsed_s, tokens = last.at - first.at, last.tokens - first.tokens
    return Service(
        idle_share=1 - (last.steps - first.steps) * step_s / elapsed_s,
        tokens_per_s=tokens / elapsed_s,
        tokens_a_chunk=tokens / (last.chunks - first.chunks),
        cores={kind: (last.cpu_s[kind] - first.cpu_s[kind]) / elapsed_s for kind in first.cpu_s},
    )


async def _read_twice(server: Server, streams: int, duration_s: float) -> tuple[_Reading, _Reading]:
    listeners = [_Listener() for _ in range(streams)]
    group, cluster = server.ready_group(), server.http.get("/cluster").json()
    pids = {"controller": group["controller_pid"], "a rank": group["ranks"][0]["pid"]}
    pids |= {"ingress": cluster["ingress"]["pid"], "clients": os.getpid()}

    def read() -> _Reading:
        """A status is sent on every tick, so wait for a new one, whose count of steps is fresh."""
        stale = server.groups()[0]["steps"]
        while (steps := server.groups()[0]["steps"]) == stale:
            time.sleep(0.005)
        cpu_s = {kind: sum(psutil.Process(pid).cpu_times()[:2]) for kind, pid in pids.items()}
        tokens, chunks = sum(each.tokens for each in listeners), sum(each.chunks for each in listeners)
        return _Reading(time.monotonic(), steps, tokens, chunks, cpu_s)

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.TaskGroup() as tasks,
    ):
        room = group["max_model_len"] - 32
        running = [tasks.create_task(each.listen(session, server.url, n, room)) for n, each in enumerate(listeners)]
        await asyncio.to_thread(wait_for, lambda: all(each.tokens > 20 for each in listeners), "every stream to start")
        first = await asyncio.to_thread(read)
        await asyncio.sleep(duration_s)
        last = await asyncio.to_thread(read)
        for task in running:
            task.cancel()
    return first, last
