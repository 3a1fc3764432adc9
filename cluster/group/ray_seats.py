"""A group's seats, as the bundles of a placement group that the controller owns.

Ray moves the bundles of a lost node when there is room again, and an actor launched into one waits until then. So a
seat is a bundle, which keeps its GPU, and the survivors' bundles are never disturbed.

Ray packs by filling one node after another, and knows nothing of stages: two stages of three get four seats on one
node and two on the next. If whole stages would fit, the group therefore asks again, while it holds the room that is
left over on each node. That leaves Ray only multiples of a stage to fill. No seat is tied to a node by this, and the
seats are still taken all at once or not at all.
"""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Mapping
from itertools import islice

from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from lockstep.cluster.group.stage_homes import StageHomes

logger = logging.getLogger("lockstep.group")

Bundle = tuple[PlacementGroup, int]

_POLL_S = 0.05
_STALE_S = 0.5
"""How old Ray's account of the free room may be."""
_REPACKS = 4
_REPACK_TIMEOUT_S = 5.0


class Seats:
    """Each of `size` seats takes `amount` of Ray's `resource`. They are numbered stage by stage."""

    def __init__(self, resource: str, amount: int, size: int, stages: int, model: str = "") -> None:
        self._resource, self._amount, self._size, self._stage_size = resource, amount, size, size // stages
        self.homes = StageHomes(model)
        self._groups: list[PlacementGroup] = []
        self.bundles = self._reserve(size)
        self.are_arranged = stages == 1
        """Until then, `bundles` may change."""
        self._arranging = asyncio.Lock()

    async def arrange(self) -> None:
        """Wait for room, and put each stage on one node where that can be done."""
        async with self._arranging:
            repacks_left = _REPACKS
            while not self.are_arranged:
                if not self._groups:  # A repack was cancelled.
                    self.bundles = self._reserve(self._size)
                group = self._groups[0]
                if not (nodes := await _wait_placed(group, _POLL_S)):
                    continue
                is_split = any(count % self._stage_size for count in Counter(nodes).values())
                leftovers = await self._find_leftovers(nodes) if is_split and repacks_left else None
                homes = await asyncio.to_thread(self.homes.read, nodes)
                if self.are_arranged:  # It has settled for fewer seats meanwhile.
                    return
                if leftovers is not None:
                    repacks_left -= 1
                    await self._repack(leftovers)
                    continue
                self.bundles = [(group, index) for index in order_by_stage(nodes, self._stage_size, homes)]
                self.are_arranged = True
                if is_split:
                    logger.warning(
                        "a stage of %d ranks lies on several nodes, so its all-reduces cross the network: "
                        "a smaller --tensor-parallel-size with more stages may be faster",
                        self._stage_size,
                    )

    def retire(self, seat: int) -> None:
        """The old bundle stays reserved, so that Ray cannot hand the same device back. Its node is tried first."""
        group, index = self.bundles[seat]
        node = placement_group_table(group)["bundles_to_node_id"].get(index) or None
        self._groups.append(placement_group([{self._resource: self._amount}], "STRICT_PACK", _soft_target_node_id=node))
        self.bundles[seat] = self._groups[-1], 0

    def settle_for(self, seats: int) -> bool:
        """Ray first places a group whole or not at all, so the seats that can be done without get one each."""
        if len(self._groups) != 1 or seats == self._size:
            return False
        if placement_group_table(self._groups[0])["state"] != "PENDING":
            return False
        self.release()
        self.bundles = self._reserve(seats) + [self._reserve(1)[0] for _ in range(seats, self._size)]
        self.are_arranged = True
        return True

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def _reserve(self, count: int) -> list[Bundle]:
        self._groups.append(placement_group([{self._resource: self._amount}] * count, strategy="PACK"))
        return [(self._groups[-1], index) for index in range(count)]

    async def _find_leftovers(self, held: list[str]) -> dict[str, int] | None:
        """Count the seats that whole stages would leave free on each node. None if too few stages would fit."""
        await asyncio.sleep(_STALE_S * random.uniform(1, 2))  # Groups that start together should not repack together.
        free = await asyncio.to_thread(available_resources_per_node)
        room = {node: int(own.get(self._resource, 0) // self._amount) + held.count(node) for node, own in free.items()}
        leftovers = {node: seats % self._stage_size for node, seats in room.items() if seats % self._stage_size}
        return leftovers if leftovers and sum(room.values()) - sum(leftovers.values()) >= self._size else None

    async def _repack(self, leftovers: dict[str, int]) -> None:
        """The leftovers are held only for a moment, so nothing can wait on them for long."""
        self.release()
        held = placement_group(
            [{self._resource: seats * self._amount} for seats in leftovers.values()],
            bundle_label_selector=[{"ray.io/node-id": node} for node in leftovers],
        )
        try:
            await _wait_placed(held, _REPACK_TIMEOUT_S)
            self.bundles = self._reserve(self._size)
            await _wait_placed(self._groups[0], _REPACK_TIMEOUT_S)
        finally:
            remove_placement_group(held)


def order_by_stage(nodes: list[str], stage_size: int, homes: Mapping[str, list[int]]) -> list[int]:
    """Order bundles, given each one's node. A node that holds a whole stage gets one that `homes` says it had.

    The places that are left go first to the other whole stages, and then to the rest, node by node.
    """
    stages: dict[int, list[int]] = {}
    whole, rest = list[int](), list[int]()
    for node in sorted(set(nodes)):
        own = [index for index, each in enumerate(nodes) if each == node]
        for stage in homes.get(node, []):
            if len(own) >= stage_size and stage not in stages and stage < len(nodes) // stage_size:
                stages[stage], own = own[:stage_size], own[stage_size:]
        cut = len(own) - len(own) % stage_size
        whole += own[:cut]
        rest += own[cut:]
    others = iter(whole + rest)
    return [
        index for stage in range(len(nodes) // stage_size) for index in stages.get(stage) or islice(others, stage_size)
    ]


def is_placed(group: PlacementGroup) -> bool:
    return bool(placement_group_table(group)["state"] == "CREATED")


async def _wait_placed(group: PlacementGroup, timeout_s: float) -> list[str]:
    """Return each bundle's node, or nothing after the timeout. This polls: to await a group, Ray starts a worker."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        table = await asyncio.to_thread(placement_group_table, group)
        if table["state"] == "CREATED":
            return [node for _, node in sorted(table["bundles_to_node_id"].items())]
        await asyncio.sleep(_POLL_S)
    return []
