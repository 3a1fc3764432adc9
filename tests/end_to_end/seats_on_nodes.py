"""Takes seats on real Ray nodes of four pretended GPUs, and prints where they were as JSON. No rank is started."""

import asyncio
import json
import os

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.util.placement_group import placement_group_table

from lockstep.cluster.group.ray_seats import Seats

NODE = {"num_cpus": 0, "num_gpus": 4, "object_store_memory": 80 * 2**20, "include_dashboard": False}


async def until(holds):
    async with asyncio.timeout(60):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def main():
    cluster, seen = Cluster(initialize_head=True, head_node_args=NODE), {}
    ray.init(address=cluster.address)
    names = {cluster.head_node.node_id: "A", "": "-"}

    def add(name):
        node = cluster.add_node(wait=False, **NODE)
        names[node.node_id] = name
        return node

    def where(seats):
        return "".join(names[placement_group_table(group)["bundles_to_node_id"][at]] for group, at in seats.bundles)

    def groups():
        tables = [each for each in placement_group_table().values() if each["state"] != "REMOVED"]
        return [[each["state"], len(each["bundles"])] for each in tables]

    async def release(seats):
        seats.release()
        await until(lambda: ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"])

    shrunk = Seats("GPU", 1, 6, stages=2)
    arranging = asyncio.create_task(shrunk.arrange())
    await asyncio.sleep(0.2)
    seen["waiting"] = groups()
    assert shrunk.settle_for(4)
    await arranging
    await until(lambda: where(shrunk).count("A") == 4)
    seen["settled"] = where(shrunk)
    await release(shrunk)

    seats, second = Seats("GPU", 1, 6, stages=2), add("B")
    await asyncio.gather(*(seats.arrange() for _ in range(6)))
    seen["arranged"], seen["held"] = where(seats), groups()

    cluster.remove_node(second, allow_graceful=True)
    await until(lambda: "B" not in where(seats))
    add("C")
    await until(lambda: "-" not in where(seats))
    seen["after a loss"] = where(seats)
    await release(seats)

    other = Seats("GPU", 1, 1, stages=1)
    await until(lambda: where(other) != "-")
    before = where(other)
    other.retire(0)
    await until(lambda: where(other) != "-")
    seen["retired"] = [before, where(other), groups()]

    crowded = Seats("GPU", 1, 6, stages=2)
    await crowded.arrange()
    seen["crowded"] = where(crowded)
    print("seen", json.dumps(seen), flush=True)


if __name__ == "__main__":
    try:
        asyncio.run(asyncio.wait_for(main(), 200))
    finally:
        for child in psutil.Process().children(recursive=True):
            child.kill()
    os._exit(0)
