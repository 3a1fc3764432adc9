"""Sends requests at a rate. The client may share the server's cores, so while a reply streams it only notes times."""

import asyncio
import math
import random
import time
from dataclasses import dataclass
from itertools import accumulate

import aiohttp

from lockstep.deploy.commands.bench.replies import Arrivals, Reply, ReplyError, read_reply
from lockstep.deploy.commands.bench.workload import Request


@dataclass(frozen=True)
class Load:
    max_concurrency: int | None = None
    request_rate: float = math.inf
    burstiness: float = 1.0

    def due_times(self, count: int, chance: random.Random) -> list[float]:
        """Return seconds from the start. The gaps follow a gamma distribution whose shape is the burstiness."""
        scale = 1 / (self.request_rate * self.burstiness)
        gaps = (chance.gammavariate(self.burstiness, scale) if scale else 0.0 for _ in range(count - 1))
        return list(accumulate(gaps, initial=0.0))


@dataclass(frozen=True)
class Run:
    load: Load
    duration_s: float
    replies: list[Reply]
    failures: list[str]


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None
    timeout_s: float

    async def run(self, requests: list[Request], load: Load, chance: random.Random) -> Run:
        async with self._session() as session:
            clients, started_at = asyncio.Semaphore(load.max_concurrency or len(requests)), time.perf_counter()

            async def send(request: Request, due_s: float) -> tuple[float, Arrivals | str]:
                await asyncio.sleep(started_at + due_s - time.perf_counter())
                async with clients:
                    # An arrival that waits for a client is late because of the server, so that wait counts.
                    began_at = time.perf_counter() if load.request_rate == math.inf else started_at + due_s
                    return began_at, await self._stream(session, request.body)

            streams = await asyncio.gather(*map(send, requests, load.due_times(len(requests), chance)))
            run = Run(load, time.perf_counter() - started_at, [], [])
        for request, (began_at, arrivals) in zip(requests, streams, strict=True):
            try:
                if isinstance(arrivals, str):
                    raise ReplyError(arrivals)
                run.replies.append(read_reply(began_at, arrivals, request.output_tokens))
            except ReplyError as error:
                run.failures.append(str(error))
        return run

    def _session(self) -> aiohttp.ClientSession:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(
            headers={"Content-Type": "application/json", **key},
            timeout=aiohttp.ClientTimeout(sock_connect=self.timeout_s, sock_read=self.timeout_s),
            # Servers drop idle connections, some after every stream, and a request that met one would fail.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )

    async def _stream(self, session: aiohttp.ClientSession, body: bytes) -> Arrivals | str:
        """Return the reply's pieces, or why there are none."""
        try:
            async with session.post(self.url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    return f"{self.url} answered {response.status}: {(await response.text(errors='replace'))[:500]}"
                return [(time.perf_counter(), piece) async for piece in response.content.iter_any()]
        except (aiohttp.ClientError, TimeoutError) as error:
            return f"no whole answer from {self.url} ({str(error) or type(error).__name__})"
