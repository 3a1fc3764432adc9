"""Keeps a live process in every seat of a group, and the spares warm. It knows nothing of shards or steps."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.launcher import Launcher, Process
from lockstep.cluster.group.rank_link import RankError, RankLink
from lockstep.cluster.protocol.channel import Channel, listen
from lockstep.workers.protocol.messages import Done, Hello, Invitation, Warm

logger = logging.getLogger("lockstep.group")

_RELAUNCH_DELAY_S = 1.0
LEAST_LAUNCH_TIMEOUT_S = 60.0
FIRST_REST_S, _LONGEST_REST_S = 120.0, 3600.0
_PINGS_A_SPARE_MAY_MISS = 4
"""One that is silent may be on the very node that was lost."""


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


@dataclass
class _Seat:
    launch: _Launch | None = None
    failed_loads: int = 0
    rests_until: float = 0.0


class Roster:
    def __init__(self, config: GroupConfig, launcher: Launcher) -> None:
        self._config, self._launcher = config, launcher
        self.spare_config = config.worker
        """What new spares get ready to load."""
        self.changed = asyncio.Event()
        self.failed_launches: list[str] = []
        """Why processes ended before they connected, since one last did connect."""
        self._seats = [_Seat() for _ in range(config.size)]
        self._spares: list[_Launch] = []
        self._launches: dict[str, _Launch] = {}
        self._retired: set[RankLink] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def seated(self) -> list[RankLink]:
        """The live processes, in the order of their seats."""
        return _live(seat.launch for seat in self._seats)

    @property
    def fit(self) -> list[RankLink]:
        """Of `seated`, those whose seats have not lately kept failing to load a shard."""
        return _live(seat.launch for seat in self._seats if seat.rests_until <= time.monotonic())

    @property
    def warm_spares(self) -> list[RankLink]:
        return _live(spare for spare in self._spares if spare.warm)

    @property
    def links(self) -> list[RankLink]:
        return self.seated + _live(self._spares)

    async def start(self) -> None:
        self._server, self._endpoint = await listen(self._launcher.host, self._on_connection)
        self._tasks |= {asyncio.create_task(self._fill(seat)) for seat in range(self._config.size)}

    def stock_spares(self) -> None:
        """Launch any that are missing, each on the node that has the fewest for its ranks."""
        nodes = [link.hello.node_id for link in self.seated]
        wanted = len(set(nodes)) if self._config.spares is None else self._config.spares
        if nodes and len(self._spares) < wanted and all(spare.warm for spare in self._spares):
            stocked = [link.hello.node_id for link in self.warm_spares]
            node = min(nodes, key=lambda node: stocked.count(node) / nodes.count(node))
            self._spares.append(spare := self._launch(partial(self._launcher.launch_spare, node)))
            self._tasks.add(task := asyncio.create_task(self._keep_spare(spare)))
            task.add_done_callback(self._tasks.discard)

    def seat_of(self, link: RankLink) -> int:
        return [seat.launch and seat.launch.link for seat in self._seats].index(link)

    def retire(self, link: RankLink) -> None:
        for index, seat in enumerate(self._seats):
            if seat.launch is not None and seat.launch.link is link:
                self._launcher.retire(index)
                self._retired.add(link)
        link.drop()

    def settle_for(self, seats: int) -> None:
        """Stop holding out for room for every seat at once."""
        if self._launcher.settle_for(seats):
            for seat in self._seats:
                if seat.launch is not None:
                    seat.launch.connected.cancel()

    def record_load(self, link: RankLink, *, failed: bool) -> None:
        """From its second failure in a row a seat is rested, for twice as long each time."""
        for seat in self._seats:
            if seat.launch is not None and seat.launch.link is link:
                seat.failed_loads = seat.failed_loads + 1 if failed else 0
                rest_s = min(FIRST_REST_S * 2 ** min(seat.failed_loads - 2, 10), _LONGEST_REST_S)
                seat.rests_until = time.monotonic() + rest_s if seat.failed_loads > 1 else 0

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._server.close()
        await asyncio.gather(*(link.dismiss() for link in self.seated))
        await asyncio.gather(*(launch.kill() for launch in self._launches.values()))
        self._launcher.close()

    async def _fill(self, seat: int) -> None:
        last: RankLink | None = None
        while True:
            try:
                last = await self._seat_one(seat, last)
            except Exception as error:  # Whatever the launcher's trouble, the seat must not be given up.
                last = None
                self._note_failed_launch(repr(error))
            if last is None:
                await asyncio.sleep(_RELAUNCH_DELAY_S)

    async def _seat_one(self, seat: int, last: RankLink | None) -> RankLink | None:
        """Return a process's link, if it ever had one, once it is gone: only then may another take its device."""
        launch = self._take_spare(last) or self._launch(partial(self._launcher.launch, seat))
        self._seats[seat].launch = launch
        if (link := await self._wait_connected(launch)) is not None:
            self.changed.set()
            await link.lost.wait()
            self.changed.set()
        await self._dismiss(launch)
        return link

    def _take_spare(self, last: RankLink | None) -> _Launch | None:
        if last is None or last in self._retired:
            return None
        for spare in self._spares:
            link = spare.link
            if link is None or link not in self.warm_spares or link.unanswered_pings > _PINGS_A_SPARE_MAY_MISS:
                continue
            if link.hello.node_id == last.hello.node_id:
                self._spares.remove(spare)
                link.device_index = last.device_index
                return spare
        return None

    async def _keep_spare(self, spare: _Launch) -> None:
        if (link := await self._wait_connected(spare)) is not None:
            with contextlib.suppress(RankError):
                await link.call(Warm(self.spare_config), Done)
                spare.warm = True
                await link.lost.wait()
        if spare in self._spares:
            await self._dismiss(spare)
            await asyncio.sleep(_RELAUNCH_DELAY_S)
            self._spares.remove(spare)

    def _launch(self, start: Callable[[Invitation], Process]) -> _Launch:
        ticket = secrets.token_hex(8)
        invitation = Invitation(self._endpoint, ticket, self._config.log_level, self._config.log_format)
        launch = _Launch(start(invitation), asyncio.get_running_loop().create_future())
        self._launches[ticket] = launch
        return launch

    async def _wait_connected(self, launch: _Launch) -> RankLink | None:
        """A launch that has no room looks like one that froze as it started, so both are tried afresh in time."""
        ended = asyncio.ensure_future(launch.process.wait())
        either: list[asyncio.Future[Any]] = [ended, launch.connected]
        timeout_s = max(self._config.placement_timeout_s, LEAST_LAUNCH_TIMEOUT_S)
        try:
            done, _ = await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
        if launch.link is None and ended in done:
            self._note_failed_launch(ended.result())
        return launch.link

    def _note_failed_launch(self, reason: str) -> None:
        logger.warning("a rank's process did not start: %s", reason)
        self.failed_launches = [*self.failed_launches[-999:], reason]
        self.changed.set()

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


def _live(launches: Iterable[_Launch | None]) -> list[RankLink]:
    return [launch.link for launch in launches if launch and launch.link and not launch.link.lost.is_set()]
