"""The order and the pace at which a router hands parked requests to a group."""

import asyncio
from dataclasses import replace

from tests.router.test_router import REQUEST, World, on_a_loop, until


@on_a_loop
async def test_replies_under_way_are_resumed_first_and_the_rest_by_priority_then_arrival():
    world = World()
    lost = await world.add_group("lost")
    world.router.open([replace(REQUEST, id="idle", priority=5)])
    world.router.open([replace(REQUEST, id="older")])
    under_way = world.router.open([replace(REQUEST, priority=9)])
    lost.emit(3, [7])
    await under_way.read()
    lost.report(state="recovering")
    await until(lambda: world.router.describe()["groups"][0]["state"] == "recovering")
    world.router.open([replace(REQUEST, id="newer")])
    world.router.open([replace(REQUEST, id="urgent", priority=-5)])
    lost.channel.close()
    fresh = await world.add_group("fresh")
    order = [(await fresh.inbox.get()).requests[0].id for _ in range(5)]
    assert order == ["r", "urgent", "older", "newer", "idle"]


@on_a_loop
async def test_a_backlog_far_larger_than_a_channel_holds_reaches_a_healthy_group_whole():
    world, large = World(), replace(REQUEST, cache_salt="x" * 2**22)
    for number in range(30):
        world.router.open([replace(large, id=str(number))])
    group = await world.add_group("group")
    async with asyncio.timeout(20):
        assert [(await group.inbox.get()).requests[0].id for _ in range(30)] == list(map(str, range(30)))
    assert world.router.describe()["ingress"]["incidents"] == []
