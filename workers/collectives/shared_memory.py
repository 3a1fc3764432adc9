"""The memory that the CPU ranks of one host exchange through. The CPU back end's kernels do the exchanging."""

import mmap
import os
import secrets
import tempfile
import time
from pathlib import Path

import numpy as np

from lockstep.workers.errors import CollectiveError, ModelError
from lockstep.workers.watch import Watch

COUNTER_STRIDE = 16
"""In 64-bit words: each rank's counter has cache lines to itself."""

_ATTACHED = 1
"""The word after a rank's counter, set once it has mapped the file."""
CORE = 2
"""The word after that: the core that the rank was last on."""


def new_segment_path() -> str:
    folder = Path("/dev/shm")
    return str((folder if folder.is_dir() else Path(tempfile.gettempdir())) / f"lockstep-{secrets.token_hex(8)}")


class SharedMemoryCollective:
    """A counter of rounds for each rank, and two mailboxes for each rank, used in turn.

    A rank that has passed round n knows that all have finished reading round n - 1, so it may reuse that
    mailbox. The file is unlinked as soon as all have mapped it, so that no crash can leave it behind.
    """

    def __init__(
        self, *, path: str, rank: int, world_size: int, mailbox_floats: int, watch: Watch, timeout_s: float
    ) -> None:
        counter_bytes = world_size * COUNTER_STRIDE * 8
        try:
            memory = _map(path, counter_bytes + 2 * world_size * mailbox_floats * 4)
            self.counters = np.frombuffer(memory, np.int64, world_size * COUNTER_STRIDE)
            self.mailboxes = np.frombuffer(memory, np.float32, offset=counter_bytes).reshape(2, world_size, -1)
            attached = self.counters[_ATTACHED::COUNTER_STRIDE]
            attached[rank] = 1
            deadline = time.monotonic() + timeout_s
            while not attached.all():
                watch.check()
                if time.monotonic() > deadline:
                    raise CollectiveError(
                        f"ranks {np.flatnonzero(attached == 0).tolist()} did not attach to {path} within "
                        f"{timeout_s:g} s; if they do not share that folder, use --collective gloo"
                    )
                time.sleep(0.002)
        finally:
            Path(path).unlink(missing_ok=True)

    def close(self) -> None:
        """The memory is unmapped when the last array that views it goes."""
        del self.counters, self.mailboxes


def _map(path: str, size_bytes: int) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        os.ftruncate(descriptor, size_bytes)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size_bytes)  # Or a full file system would be a SIGBUS later.
        return mmap.mmap(descriptor, size_bytes)
    except OSError as error:
        raise ModelError(
            f"the ranks need {size_bytes / 2**20:.0f} MiB in {Path(path).parent} ({error.strerror}): enlarge it "
            "(docker run --shm-size), lower --max-num-batched-tokens, or use --collective gloo"
        ) from error
    finally:
        os.close(descriptor)
