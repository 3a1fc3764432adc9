"""A controller's side of its channels to the ingresses."""

import asyncio
import logging
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

from cluster.channel import Channel, listen
from cluster.controller.controller import Controller
from cluster.controller.messages import AskMetrics, Cancel, GroupStatus, Heartbeat, Outputs, PrefixSeen, Submit
from cluster.controller.outbox import Outbox
from cluster.engine.request import Output
from workers.connection import Endpoint
from workers.wire import encode

logger = logging.getLogger("lockstep.controller")

INGRESS_TIMEOUT_S = 30
LINGER_S = 3.0
"""For the proxies to stop sending requests to an ingress that knows no other group."""


class ControllerServer:
    """A request belongs to the channel that last submitted it, and is aborted when that channel is lost."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._silence_s: dict[Channel, int] = {}
        self._owners: dict[str, Channel] = {}
        self._draining = False
        self._outbox = Outbox(controller.engine.config.stream_period_s, self._send_outputs)
        controller.on_outputs, controller.on_status = self._outbox.put, self._send_status

    async def start(self, host: str) -> Endpoint:
        self._server, endpoint = await listen(host, self._on_connection)
        self._watcher = asyncio.create_task(self._drop_silent_ingresses())
        return endpoint

    async def drain(self, timeout_s: float) -> None:
        """Serve on, as the ingresses' last resort, until there has been nothing to do for a while."""
        self._draining = True
        self._send_status()
        began = busy_at = time.monotonic()
        while self._status().state == "draining" and self._silence_s:
            await asyncio.sleep(0.1)
            now = time.monotonic()
            busy_at = now if self._owners else busy_at
            if now - busy_at > LINGER_S or now - began > timeout_s:
                return

    def stop(self) -> None:
        """Hand every request back: the ingresses resume them elsewhere, and hold it against none."""
        self._outbox.flush()
        self._watcher.cancel()
        self._server.close()
        for channel in list(self._silence_s):
            channel.send(replace(self._controller.status(), state="stopping"))
            channel.close()

    def _on_connection(self, channel: Channel) -> None:
        self._silence_s[channel] = 0
        channel.on_message, channel.on_close = (
            partial(self._on_message, channel),
            partial(self._on_close, channel),
        )
        channel.send(self._status())

    def _on_message(self, channel: Channel, message: object) -> None:
        self._silence_s[channel] = 0
        match message:
            case Submit(requests, prefix_keys):
                # An ingress that has reconnected may be here before its old channel is seen to be gone.
                if stale := [request.id for request in requests if request.id in self._owners]:
                    self._cancel(stale)
                self._owners.update((request.id, channel) for request in requests)
                self._controller.submit(requests)
                for other in self._silence_s.keys() - {channel} if prefix_keys else ():
                    other.send(PrefixSeen(prefix_keys or []))
            case Cancel(request_ids):
                self._cancel([request_id for request_id in request_ids if self._owners.get(request_id) is channel])
            case Heartbeat():
                self._controller.meter.take_counts(message)
            case AskMetrics(ticket):
                channel.send(self._controller.meter.snapshot(ticket, self._status()))

    def _on_close(self, channel: Channel) -> None:
        del self._silence_s[channel]
        self._cancel([request_id for request_id, owner in self._owners.items() if owner is channel])

    def _cancel(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            del self._owners[request_id]
            self._outbox.forget(request_id)
        self._controller.cancel(request_ids)

    def _send_outputs(self, outputs: list[Output]) -> None:
        by_channel: defaultdict[Channel, list[Output]] = defaultdict(list)
        for output in outputs:
            by_channel[self._owners.pop(output.id) if output.is_last else self._owners[output.id]].append(output)
        for channel, own in by_channel.items():
            channel.send(Outputs(own))

    def _status(self) -> GroupStatus:
        status = self._controller.status()
        return replace(status, state="draining") if self._draining and status.state == "ready" else status

    def _send_status(self) -> None:
        frame = encode(self._status())
        for channel in self._silence_s:
            channel.send_frame(frame)

    async def _drop_silent_ingresses(self) -> None:
        while True:
            await asyncio.sleep(1)
            for channel in self._silence_s:
                self._silence_s[channel] += 1
                if self._silence_s[channel] > INGRESS_TIMEOUT_S:
                    logger.warning("an ingress was silent for %d s: aborting its requests", INGRESS_TIMEOUT_S)
                    channel.close()
