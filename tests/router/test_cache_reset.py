"""A reset of the prefix cache: the router against controllers that the test plays, and then against real groups."""

import asyncio
from dataclasses import replace

import httpx
import pytest

from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.cluster.ingress.http.app import create_app
from lockstep.cluster.protocol.cache_reset import ResetPrefixCache
from lockstep.cluster.protocol.channel import listen
from lockstep.cluster.protocol.messages import GroupRecord
from lockstep.cluster.router.interface import RefusedError
from lockstep.cluster.router.router import Router
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.settings import make_settings
from lockstep.deploy.runtime.embedded import embed
from tests import oracle
from tests.router.test_router import REQUEST, Group, World, on_a_loop, until
from tests.workers import unchecked


@on_a_loop
async def test_a_reset_waits_for_a_group_that_this_ingress_has_yet_to_connect_to():
    world, late = World(), Group("late")
    known = await world.add_group("known")
    _, endpoint = await listen("127.0.0.1", late.on_open)
    world.directory.entries.append(GroupRecord("late", endpoint, "weights", "late", "node", 0, 0.0))
    resetting = asyncio.create_task(world.router.reset_prefix_cache("ann"))
    known.channel.send(await known.inbox.get())
    reset = await late.inbox.get()
    assert (reset.salt_prefix, resetting.done()) == ("ann", False)
    late.channel.send(reset)
    await resetting


@on_a_loop
async def test_a_reset_does_not_wait_for_a_lost_group_and_fails_over_one_that_never_obeys():
    world = World(controller_timeout_s=1)
    staying, lost = await world.add_group("staying"), await world.add_group("lost")
    resetting = asyncio.create_task(world.router.reset_prefix_cache(""))
    staying.channel.send(await staying.inbox.get())
    lost.channel.close()
    await resetting
    resetting = asyncio.create_task(world.router.reset_prefix_cache(""))
    while not (await asyncio.wait([resetting], timeout=0.1))[0]:
        staying.report()
    with pytest.raises(RefusedError, match="group staying did not answer"):
        await resetting


@on_a_loop
async def test_a_stream_from_before_another_ingresss_reset_resumes_under_a_salt_of_its_own():
    world = World()
    first = await world.add_group("first")
    for name in ("ann", "bob"):
        world.router.open([replace(REQUEST, id=name, cache_salt=name)])
        await first.inbox.get()
    first.channel.send(ResetPrefixCache("elsewhere", "ann"))
    second = await world.add_group("second")
    first.channel.close()
    ann, bob = [(await second.inbox.get()).requests[0] for _ in range(2)]
    assert (ann.id, ann.cache_salt.startswith("ann"), bob.cache_salt) == ("ann", False, "bob")


def test_after_a_reset_through_one_ingress_only_that_key_misses_on_every_group_through_any(tmp_path):
    oracle.save_random_gpt2(tmp_path, vocab_size=50257, n_positions=512, n_embd=16, n_layer=1)
    tokenizer = str(oracle.model_folder(oracle.DISTILGPT2))
    flags = {"tokenizer": tokenizer, "threads_per_rank": 1, "num_gpu_blocks_override": 320, "api_key": ["ann", "bob"]}
    settings = make_settings({"model": str(tmp_path), "routing": "round_robin", "runner_cls": unchecked.NAME, **flags})
    config = configure_server(settings, inspect_model(settings, download_weights=False), gpus=0)

    def client_of(app):
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    async def hits(client, key):
        """Two requests in turn meet both groups. Scoring hits only if the score cache does."""
        found = []
        for body in [{"prompt": [5] * 40}] * 2 + [{"prompt": [6] * 40, "prompt_logprobs": 0}] * 2:
            reply = await client.post("/v1/completions", json=body | {"max_tokens": 1}, headers={"x-api-key": key})
            found.append(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0)
        return found

    async def run():
        async with embed(config, [ProcessLauncher(), ProcessLauncher()]) as server, client_of(server.app) as first:
            for expected in (False, True):
                assert [await hits(first, key) for key in ("ann", "bob")] == [[expected] * 4] * 2
            assert (await first.post("/reset_prefix_cache", headers={"x-api-key": "ann"})).json() == {"success": True}
            router = Router(config.router, server.directory)
            app = create_app(config.ingress, router)
            router.start()
            await until(lambda: len(router.describe()["groups"]) == 2)
            async with client_of(app) as later:
                assert [await hits(later, key) for key in ("ann", "bob")] == [[False] * 4, [True] * 4]
            assert await hits(first, "ann") == [True] * 4
            router.stop()

    asyncio.run(run())
