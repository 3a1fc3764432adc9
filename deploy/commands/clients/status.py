"""`lockstep status`: ask a server how it is, once or again and again."""

import time
from collections import deque

import httpx
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from lockstep.deploy.commands.clients.metrics import Reading
from lockstep.deploy.commands.clients.server import Server, error_message, json_object
from lockstep.deploy.commands.clients.status_view import Snapshot, render
from lockstep.deploy.errors import ServeError

_TIMEOUT_S = 10.0
_WINDOW_S = 60.0
_PIPE_COLUMNS = 200
"""Wide enough that no row is folded on its way to grep."""


class Observer:
    def __init__(self, server: Server, client: httpx.Client) -> None:
        self._server, self._client = server, client
        self._readings: deque[Reading] = deque()

    def look(self) -> Snapshot:
        try:
            cluster, ready = self._client.get("/cluster"), self._client.get("/ready")
            if cluster.status_code != 200:
                raise ServeError(self._server.describe_refusal(cluster))
            body = json_object(cluster) or {}
            if not isinstance(body.get("groups"), list):
                raise ServeError(f"{self._server.url}/cluster is not a Lockstep's: check --url")
        except httpx.RequestError as error:
            raise ServeError(self._server.explain_silence(error)) from None
        why_not_ready = None if ready.status_code == 200 else error_message(ready)
        why_no_metrics = self._read_metrics()
        return Snapshot(self._server.url, why_not_ready, body, list(self._readings), why_no_metrics)

    def _read_metrics(self) -> str | None:
        """Return why not, if they cannot be read: the rest is worth showing without them."""
        try:
            response = self._client.get("/metrics")
            if response.status_code != 200:
                raise ValueError(f"it answered {response.status_code}")
            self._readings.append(Reading.parse(response.text, time.monotonic()))
        except (ValueError, httpx.RequestError) as error:
            self._readings.clear()
            return str(error) or type(error).__name__
        while len(self._readings) > 2 and self._readings[-1].at_s - self._readings[0].at_s > _WINDOW_S:
            self._readings.popleft()
        return None


def status(server: Server, *, watch: bool, interval_s: float) -> int:
    """Return 0 if the server is ready, and 1 if not."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    with httpx.Client(**server.client_options(_TIMEOUT_S)) as client:
        observer = Observer(server, client)
        if watch:
            _watch(observer, console, interval_s)
        snapshot = observer.look()
        if snapshot.readings:  # A rate takes two.
            time.sleep(interval_s)
            snapshot = observer.look()
    console.print(render(snapshot))
    return 0 if snapshot.why_not_ready is None else 1


def _watch(observer: Observer, console: Console, interval_s: float) -> None:
    """Go on until interrupted, through any outage: that is when it is wanted."""
    with Live(console=console, auto_refresh=False) as live:
        while True:
            view: RenderableType
            try:
                view = render(observer.look())
            except ServeError as error:
                view = Text(str(error), "red")
            if console.is_interactive:
                live.update(view, refresh=True)
            else:
                console.print(time.strftime("%H:%M:%S"), view, "", sep="\n")
            time.sleep(interval_s)
