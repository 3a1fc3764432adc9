"""Keeps a request to stop, which is the server's to obey, from reaching the private Ray first."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def shielding_ray() -> Iterator[None]:
    """Start Ray inside this. It has no setting for either change, so two of its names are replaced meanwhile.

    Each of its processes gets a process group of its own: `timeout` and a shell's `kill %1` signal the server's whole
    group, and Ray would die under the requests that are draining. And it installs no SIGTERM handler, which would exit
    with status 15.
    """
    from ray._private import services, utils

    spawner: Any = services
    handlers: Any = utils
    originals = spawner.ConsolePopen, handlers.set_sigterm_handler
    spawner.ConsolePopen, handlers.set_sigterm_handler = partial(spawner.ConsolePopen, process_group=0), lambda _: None
    try:
        yield
    finally:
        spawner.ConsolePopen, handlers.set_sigterm_handler = originals
