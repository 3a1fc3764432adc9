"""How far a run is: a bar in a terminal, and a line now and then in a log."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lockstep.deploy.commands.batch.rows import Row
from lockstep.deploy.commands.clients.terminal import plain_line

logger = logging.getLogger("lockstep")

LOG_PERIOD_S = 10.0
_BAR_PERIOD_S = 0.25
_ERRORS_SHOWN = 5


class Tally:
    def __init__(self, total: int, done: int, errors: int) -> None:
        self.total, self.done, self.errors = total, done, errors
        self._new_rows = self._new_errors = self._tokens = 0
        self._began = time.monotonic()

    def start_clock(self) -> None:
        self._began = time.monotonic()

    def count(self, row: Row) -> None:
        self.done += 1
        self._new_rows += 1
        if row.error is not None:
            self.errors += 1
            self._new_errors += 1
            if self._new_errors <= _ERRORS_SHOWN:
                more = " Further errors are only in the output." if self._new_errors == _ERRORS_SHOWN else ""
                logger.warning("%s%s", plain_line(row.error["message"]), more)
        match row.response:
            case {"body": {"usage": {"completion_tokens": int(tokens)} | {"output_tokens": int(tokens)}}}:
                self._tokens += tokens

    def __str__(self) -> str:
        parts, elapsed_s = [f"{self.done:,} of {self.total:,} rows", f"{self.errors:,} failed"], self._elapsed_s()
        if self._tokens:
            parts.append(f"{self._tokens / elapsed_s:,.0f} output tokens/s")
        return ", ".join(parts)

    def with_forecast(self) -> str:
        if not self._new_rows:
            return str(self)
        left_s = (self.total - self.done) * self._elapsed_s() / self._new_rows
        return f"{self}, {timedelta(seconds=round(left_s))} left"

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began


async def show_progress(tally: Tally) -> None:
    """Run until cancelled."""
    console = Console(stderr=True)
    while not console.is_interactive:
        await asyncio.sleep(LOG_PERIOD_S)
        logger.info("%s", tally.with_forecast())
    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, expand=True) as bar, _logs_above():
        task = bar.add_task("", total=tally.total)
        while True:
            bar.update(task, completed=tally.done, description=tally.with_forecast(), refresh=True)
            await asyncio.sleep(_BAR_PERIOD_S)


@contextmanager
def _logs_above() -> Iterator[None]:
    """While a bar is up, `sys.stderr` is a stand-in that prints above it."""
    streams = {handler: handler.stream for handler in logger.handlers if isinstance(handler, logging.StreamHandler)}
    for handler in streams:
        handler.setStream(sys.stderr)
    try:
        yield
    finally:
        for handler, stream in streams.items():
            handler.setStream(stream)
