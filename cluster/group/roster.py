"""Keeps a live process in every seat of a group, and the spares warm. It knows nothing of shards or steps."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cluster.channel import Channel, listen
from cluster.group.config import GroupConfig
from cluster.group.launcher import Launcher, Process
from cluster.group.rank_link import RankError, RankLink
from workers.messages import Done, Hello, Invitation, Warm

logger = logging.getLogger("lockstep.group")

_RELAUNCH_DELAY_S = 1.0


@dataclass(eq=False)
class _Launch:
    process: Process
    connected: asyncio.Future[RankLink]
    link: RankLink | None = None
    first_half: tuple[Hello, Channel] | None = None
    warm: bool = False

    async def kill(self) -> None:
        if self.link is not None:
            self.link.drop()
        await self.process.kill(self.link.hello if self.link else None)


class Roster:
    def __init__(self, config: GroupConfig, launcher: Launcher) -> None:
        self._config, self._launcher = config, launcher
        self.changed = asyncio.Event()
        self.failed_launches: list[str] = []
        """Why processes ended before they connected, since one last did connect."""
        self._seats: list[_Launch | None] = [None] * config.size
        self._spares: list[_Launch] = []
        self._launches: dict[str, _Launch] = {}
        self._retired: set[RankLink] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def seated(self) -> list[RankLink]:
        """The live processes, in the order of their seats."""
        return _live(self._seats)

    @property
    def warm_spares(self) -> list[RankLink]:
        return _live([spare for spare in self._spares if spare.warm])

    @property
    def links(self) -> list[RankLink]:
        return _live([*self._seats, *self._spares])

    async def start(self) -> None:
        self._server, self._endpoint = await listen(self._launcher.host, self._on_connection)
        self._tasks |= {asyncio.create_task(self._fill(seat)) for seat in range(self._config.size)}

    def stock_spares(self) -> None:
        """Launch any that are missing, each on the node that has the fewest for its ranks."""
        nodes = [link.hello.node_id for link in self.seated]
        if nodes and len(self._spares) < self._config.spares and all(spare.warm for spare in self._spares):
            stocked = [link.hello.node_id for link in self.warm_spares]
            node = min(nodes, key=lambda node: stocked.count(node) / nodes.count(node))
            self._spares.append(spare := self._launch(partial(self._launcher.launch_spare, node)))
            self._tasks.add(task := asyncio.create_task(self._keep_spare(spare)))
            task.add_done_callback(self._tasks.discard)

    def retire(self, link: RankLink) -> None:
        for seat, launch in enumerate(self._seats):
            if launch is not None and launch.link is link:
                self._launcher.retire(seat)
                self._retired.add(link)
        link.drop()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._server.close()
        await asyncio.gather(*(launch.kill() for launch in self._launches.values()))
        self._launcher.close()

    async def _fill(self, seat: int) -> None:
        last: RankLink | None = None
        while True:
            launch = self._take_spare(last) or self._launch(partial(self._launcher.launch, seat))
            self._seats[seat] = launch
            if (last := await self._wait_connected(launch)) is not None:
                self.changed.set()
                await last.lost.wait()
                self.changed.set()
            # The old process must be gone before another takes its device.
            await self._dismiss(launch)
            if last is None:
                await asyncio.sleep(_RELAUNCH_DELAY_S)

    def _take_spare(self, last: RankLink | None) -> _Launch | None:
        if last is None or last in self._retired:
            return None
        for spare in self._spares:
            if spare.link in self.warm_spares and spare.link and spare.link.hello.node_id == last.hello.node_id:
                self._spares.remove(spare)
                spare.link.device_index = last.device_index
                return spare
        return None

    async def _keep_spare(self, spare: _Launch) -> None:
        if (link := await self._wait_connected(spare)) is not None:
            with contextlib.suppress(RankError):
                await link.call(Warm(self._config.worker), Done)
                spare.warm = True
                await link.lost.wait()
        if spare in self._spares:
            await self._dismiss(spare)
            await asyncio.sleep(_RELAUNCH_DELAY_S)
            self._spares.remove(spare)

    def _launch(self, start: Callable[[Invitation], Process]) -> _Launch:
        ticket = secrets.token_hex(8)
        launch = _Launch(start(Invitation(self._endpoint, ticket)), asyncio.get_running_loop().create_future())
        self._launches[ticket] = launch
        return launch

    async def _wait_connected(self, launch: _Launch) -> RankLink | None:
        ended = asyncio.ensure_future(launch.process.wait())
        try:
            await asyncio.wait([ended, launch.connected], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            ended.cancel()
        if launch.link is None:
            logger.warning("a rank's process ended before it connected: %s", ended.result())
            self.failed_launches.append(ended.result())
            self.changed.set()
        return launch.link

    async def _dismiss(self, launch: _Launch) -> None:
        await launch.kill()
        self._launches = {ticket: other for ticket, other in self._launches.items() if other is not launch}

    def _on_connection(self, channel: Channel) -> None:
        channel.on_message = partial(self._on_hello, channel)

    def _on_hello(self, channel: Channel, hello: Hello) -> None:
        if (launch := self._launches.get(hello.ticket)) is None:
            channel.close()
        elif launch.first_half is None:
            launch.first_half = (hello, channel)
        else:
            channels = {hello.connection: channel, launch.first_half[0].connection: launch.first_half[1]}
            launch.link = RankLink(hello, channels["steps"], channels["control"])
            launch.connected.set_result(launch.link)
            self.failed_launches.clear()


def _live(launches: "list[_Launch | None] | list[_Launch]") -> list[RankLink]:
    return [launch.link for launch in launches if launch and launch.link and not launch.link.lost.is_set()]
