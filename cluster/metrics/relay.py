"""An ingress's part in the metrics: it hands its counts to the controllers, and fetches theirs for a scrape."""

import asyncio
import itertools
from collections import defaultdict
from typing import NamedTuple

from lockstep.cluster.metrics.tally import Tally
from lockstep.cluster.protocol.channel import Channel
from lockstep.cluster.protocol.messages import AskMetrics, Heartbeat, Snapshot

ANY_GROUP = ""
ANSWER_TIMEOUT_S = 1.0


class Reading(NamedTuple):
    """One group, as of a scrape."""

    id: str
    state: str
    snapshot: Snapshot | None
    """None if its controller did not answer. An older one could be behind what another ingress has shown."""


class MetricsRelay:
    """Keeps a count only until it can be handed over, so replacing an ingress resets nothing."""

    def __init__(self) -> None:
        self._pending: defaultdict[str, Tally] = defaultdict(Tally)
        self._lost_groups: list[str] = []
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Snapshot]] = {}

    def tally(self, group_id: str = ANY_GROUP) -> Tally:
        """Return where to count for a group. It may be sent at the next `await`, so do not keep it."""
        return self._pending[group_id]

    def note_lost(self, group_id: str) -> None:
        self._lost_groups.append(group_id)

    def deliver(self, channels: dict[str, Channel]) -> None:
        """Send each group its counts. The first of `channels` also gets those of no group, or of one that is gone."""
        if not channels:
            return
        keeper = next(iter(channels.values()))
        for group_id, tally in self._pending.items():
            channels.get(group_id, keeper).send(Heartbeat(counts=tally))
        if self._lost_groups:
            keeper.send(Heartbeat(lost_groups=self._lost_groups))
        self._pending.clear()
        self._lost_groups = []

    async def fetch(self, channels: dict[str, Channel]) -> dict[str, Snapshot]:
        """Return the snapshots that come in time. They hold all that this ingress has counted."""
        self.deliver(channels)
        tickets = {group_id: next(self._tickets) for group_id in channels}
        answers = {group_id: asyncio.Future[Snapshot]() for group_id in channels}
        try:
            for group_id, ticket in tickets.items():
                self._answers[ticket] = answers[group_id]
                channels[group_id].send(AskMetrics(ticket))
            if answers:
                await asyncio.wait(answers.values(), timeout=ANSWER_TIMEOUT_S)
        finally:
            for ticket in tickets.values():
                self._answers.pop(ticket, None)
        return {group_id: answer.result() for group_id, answer in answers.items() if answer.done()}

    def receive(self, snapshot: Snapshot) -> None:
        if (answer := self._answers.pop(snapshot.ticket, None)) is not None:
            answer.set_result(snapshot)
