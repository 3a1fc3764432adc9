"""Ranks as child processes, for tests, benchmarks and machines without Ray."""

import asyncio
import os
import signal
import subprocess
import sys

from lockstep.workers.protocol.messages import Hello, Invitation
from lockstep.workers.protocol.wire import encode

_POLL_S = 0.02


class ChildProcess:
    def __init__(self, invitation: Invitation, device_index: int, environment: dict[str, str]) -> None:
        command = [sys.executable, "-m", "lockstep.workers.rank.process", str(device_index)]
        # The child inherits the mask. A request to stop reaches the whole process group, and is the parent's to obey.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self._popen = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._popen.stdin is not None
        with self._popen.stdin as stdin:
            stdin.write(encode(invitation))

    async def wait(self) -> str:
        while self._popen.poll() is None:  # noqa: ASYNC110 (child watchers differ between platforms and loops)
            await asyncio.sleep(_POLL_S)
        return f"it exited with status {self._popen.returncode}"

    async def kill(self, hello: Hello | None) -> None:
        self._popen.kill()
        await self.wait()


class ProcessLauncher:
    host = "127.0.0.1"

    def __init__(self, devices: list[int] | None = None, environments: list[dict[str, str]] | None = None) -> None:
        """Seat i gets GPU `devices[i]`, by default i, and the extra variables `environments[i]`."""
        self._devices, self._environments = devices, environments
        self._retired: set[int] = set()

    def launch(self, seat: int, invitation: Invitation) -> "ChildProcess | NoProcess":
        if seat in self._retired:
            return NoProcess()
        extra = self._environments[seat] if self._environments else {}
        return ChildProcess(invitation, self._devices[seat] if self._devices else seat, child_environment() | extra)

    def launch_spare(self, node_id: str, invitation: Invitation) -> ChildProcess:
        return ChildProcess(invitation, 0, child_environment())

    def note_ranks(self, node_ids: list[str]) -> None:
        """There is only this node."""

    def retire(self, seat: int) -> None:
        self._retired.add(seat)

    def settle_for(self, seats: int) -> bool:
        return False  # No seat waits for another.

    def describe_room(self) -> str:
        return f"{len(self._retired)} of this machine's devices are retired"

    def close(self) -> None:
        """Nothing is reserved."""


class NoProcess:
    """A launch that never finds room."""

    async def wait(self) -> str:
        return await asyncio.Future[str]()

    async def kill(self, hello: Hello | None) -> None:
        """There is nothing to end."""


def child_environment() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
