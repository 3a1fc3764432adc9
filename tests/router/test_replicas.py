"""Two real groups behind two ingresses, which the requests reach in turn as through a load balancer."""

import asyncio
import itertools
from dataclasses import replace

import httpx

from benchmarks.routing import hit_rate
from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.cluster.ingress.http.app import create_app
from lockstep.cluster.router.router import Router
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.settings import make_settings
from lockstep.deploy.runtime.embedded import embed
from tests import oracle
from tests.workers import unchecked


async def measure(config, directory, routing):
    routers = [Router(replace(config.router, routing=routing), directory) for _ in range(2)]
    apps = itertools.cycle([create_app(config.ingress, router) for router in routers])
    for router in routers:
        router.start()
    while any(len(router.describe()["groups"]) < 2 for router in routers):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    transport = httpx.ASGITransport(lambda *arguments: next(apps)(*arguments))
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        rate = await hit_rate(client, conversations=24, turns=4, seed=len(routing), at_once=1)
    for router in routers:
        router.stop()
    return rate


def test_conversations_find_their_cache_whichever_ingress_they_come_through(tmp_path):
    """The conversations come to 628 blocks: they fit the two caches together, and neither alone."""
    oracle.save_random_gpt2(tmp_path, vocab_size=50257, n_positions=512, n_embd=16, n_layer=1)
    tokenizer = str(oracle.model_folder(oracle.DISTILGPT2))
    flags = {
        "tokenizer": tokenizer,
        "threads_per_rank": 1,
        "num_gpu_blocks_override": 320,
        "runner_cls": unchecked.NAME,
    }
    settings = make_settings({"model": str(tmp_path), **flags})
    config = configure_server(settings, inspect_model(settings, download_weights=False), gpus=0)

    async def compare():
        async with embed(config, [ProcessLauncher(), ProcessLauncher()]) as server:
            return [await measure(config, server.directory, routing) for routing in ("prefix", "round_robin")]

    by_prefix, in_turn = asyncio.run(compare())
    print(f"cached: {by_prefix:.1%} by prefix, {in_turn:.1%} in turn")
    assert by_prefix > 1.5 * in_turn > 0
