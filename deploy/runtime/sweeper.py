"""Clears a private Ray away when its owner dies without the chance to, as by SIGKILL or a closed terminal.

Ray's agents and Serve's HAProxy would live on, and HAProxy would keep the port from the next server.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PASSES, _PAUSE_S = 50, 0.1
"""A process may start another while it is being found, so the search is repeated."""


@contextmanager
def swept(home: Path) -> Iterator[None]:
    """On leaving or on dying, end every process that was started with this `HOME`, and remove the folder.

    Enter before `HOME` is set. The sweeper has a session of its own, which no signal to the terminal reaches.
    """
    with subprocess.Popen([sys.executable, "-P", __file__, home], stdin=subprocess.PIPE, start_new_session=True):
        yield


def _sweep(home: str) -> None:
    for _ in range(_PASSES):
        left = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("HOME") == home]
        if not left:
            break
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_PAUSE_S)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.buffer.read()  # The owner holds the other end, and writes nothing.
    _sweep(sys.argv[1])
