"""Two pipeline stages under 16 clients: beside two tensor ranks on one machine, or over a slow link between two nodes.

python -m benchmarks.stages machine|network [MODEL] [flags of lockstep serve]

`network` needs root. It starts two Ray nodes in network namespaces, with 1 ms of delay each way and 1 Gbit/s.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks.slow_cable import slow_cable
from tests import oracle
from tests.end_to_end.ray_cluster import RayCluster
from tests.end_to_end.two_hosts import FAR, NEAR, two_hosts
from tests.server import Server

CLIENTS, REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 64, 96
_DELAY_S, _BITS_PER_S = 0.001, 1e9


def tokens_per_s(server: Server) -> float:
    def stream(_: int) -> None:
        body = {"prompt": random.choices(range(1000, 30_000), k=PROMPT_TOKENS), "max_tokens": NEW_TOKENS}
        body |= {"ignore_eos": True, "stream": True, "temperature": 0.7, "top_p": 0.95, "top_k": 40}
        reply = server.http.post("/v1/completions", json=body)
        if '"finish_reason":"length"' not in reply.text:
            raise RuntimeError(reply.text[-300:])

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(stream, range(REQUESTS)))
    return REQUESTS * NEW_TOKENS / (time.monotonic() - began)


def compare(runs: dict[str, Callable[[], float]], rounds: int) -> None:
    """The two take turns. The first round only warms them up."""
    pairs = [[run() for run in runs.values()] for _ in range(1 + rounds)][1:]
    for name, speeds in zip(runs, zip(*pairs, strict=True), strict=True):
        print(f"{name:20}{statistics.median(speeds):8.1f} tokens/s")
    ratios = sorted(second / first for first, second in pairs)
    print(f"ratio {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}")


def on_one_machine(model: str, flags: list[str], rounds: int) -> None:
    def alone(server: Server, other: Server) -> float:
        with other.stopped():
            return tokens_per_s(server)

    with Server(model, "-tp", "2", *flags) as ranks, Server(model, "-pp", "2", *flags) as stages:
        compare({"-tp 2": partial(alone, ranks, stages), "-pp 2": partial(alone, stages, ranks)}, rounds)


def over_the_network(model: str, flags: list[str], rounds: int) -> None:
    """The flags may name another layout of two ranks."""
    oracle.model_folder(model)  # The namespaces have no way out.
    with ExitStack() as stack:
        far = stack.enter_context(two_hosts())
        switch = stack.enter_context(slow_cable(far, _DELAY_S, _BITS_PER_S))
        cluster = stack.enter_context(RayCluster(os.environ | {"HF_HUB_OFFLINE": "1"}, haproxy=True))
        cluster.start_head(1, NEAR)
        cluster.start_node(far, FAR)
        line = " ".join([model, "-pp 2 --threads-per-rank 1", *flags])
        server = stack.enter_context(cluster.serve_as_job("serving", line))
        assert {rank["node"] for rank in server.ready_group()["ranks"]} == {NEAR, FAR}

        def run(slow: bool) -> float:
            switch(slow)
            return tokens_per_s(server)

        compare({"no delay": partial(run, False), "1 ms, 1 Gbit/s": partial(run, True)}, rounds)
        carried = psutil.net_io_counters(pernic=True)["slow"]
        tokens = (1 + rounds) * REQUESTS * (PROMPT_TOKENS + NEW_TOKENS)
        print(f"{(carried.bytes_sent + carried.bytes_recv) / tokens:,.0f} bytes a token crossed the slow link")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.stages", description=__doc__)
    parser.add_argument("part", choices=["machine", "network"])
    parser.add_argument("model", nargs="?", default=oracle.SMOLLM)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args(arguments)
    (on_one_machine if options.part == "machine" else over_the_network)(options.model, flags, options.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
