"""An NCCL communicator that can be given up whatever its peers do."""

import ipaddress
import logging
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from lockstep.workers.collectives.symmetric import SymmetricBuffer
from lockstep.workers.errors import CollectiveError
from lockstep.workers.watch import ABORTED, Watch

logger = logging.getLogger("lockstep.rank")

_TORCH_SETTINGS = {
    # This does away with torch's watchdog, and nothing here waits on a collective. On an error the watchdog
    # sleeps for a minute, holding a lock that every launch needs, and then ends the process.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # Rows of padding are NaN by design.
    "TORCH_NCCL_NAN_CHECK": "0",
}
_POLL_S = 0.02
_ABORT_TIMEOUT_S = 10.0


class NcclGroup:
    """A thread of its own does the abort, as the step thread may not be free to.

    Behind a kernel that waits for a dead peer CUDA's queue fills up, and then the next launch blocks. Only
    an abort ends that kernel. It then waits for every graph that holds a collective to be destroyed.
    """

    def __init__(self, own_host: str, device: torch.device, watch: Watch) -> None:
        os.environ.update(_TORCH_SETTINGS)
        # Left to itself NCCL takes the first interface that it finds, which the peers may not reach.
        # A setting names the way to other nodes, so it does not hold for a group that meets on loopback.
        interface = interface_with(own_host)
        if interface and ("NCCL_SOCKET_IFNAME" not in os.environ or ipaddress.ip_address(own_host).is_loopback):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
        self._device, self._watch = device, watch
        self._group: Any = None
        self._interrupted = threading.Event()
        self._sentry: threading.Thread | None = None

    def connect(self, store: Store, rank: int, world_size: int, timeout: timedelta) -> None:
        """Block until all ranks have come."""
        torch.cuda.set_device(self._device)
        library: Any = dist.distributed_c10d
        # With these, a collective goes on the current stream, so there is nothing to wait for.
        self._reduce_options, self._gather_options = library.AllreduceOptions(), library.AllgatherOptions()
        self._broadcast_options = library.BroadcastOptions()
        self._reduce_options.asyncOp = self._gather_options.asyncOp = self._broadcast_options.asyncOp = False
        options = library.ProcessGroupNCCL.Options()
        options._timeout = timeout
        self._group = library.ProcessGroupNCCL(store, rank, world_size, options)
        try:
            self._group.eager_connect_single_device(self._device)
        finally:
            # Not sooner: torch has no communicator to abort until this call returns, however late that is.
            sentry = threading.Thread(target=self._abort_when_told, name="nccl-sentry", daemon=True)
            sentry.start()
            self._sentry = sentry

    def all_reduce(self, x: Tensor) -> None:
        self._queue(lambda group: group.allreduce([x], self._reduce_options))

    def allocate(self, size_bytes: int) -> SymmetricBuffer:
        return SymmetricBuffer(self._group, self._device, size_bytes)

    def all_gather(self, parts: Tensor, x: Tensor) -> None:
        self._queue(lambda group: group._allgather_base(parts.view(-1), x.view(-1), self._gather_options))

    def broadcast(self, x: Tensor) -> None:
        self._queue(lambda group: group.broadcast([x], self._broadcast_options))

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self.interrupt()
        if self._sentry is not None:
            self._sentry.join(_ABORT_TIMEOUT_S)
            if self._sentry.is_alive():
                logger.warning("NCCL's abort has not ended after %g s: going on without it", _ABORT_TIMEOUT_S)

    def _queue(self, collective: Callable[[Any], Any]) -> None:
        group = self._group
        self._watch.check()
        if self._interrupted.is_set():
            raise CollectiveError("this epoch's NCCL group has been given up")
        try:
            collective(group)
        except dist.DistError as error:
            self._watch.check()
            raise CollectiveError(f"NCCL failed: {error}") from error

    def _abort_when_told(self) -> None:
        torch.cuda.set_device(self._device)  # Now, as the abort of another of this rank's groups may hold CUDA up.
        while not self._watch.words[ABORTED] and not self._interrupted.wait(_POLL_S):
            pass
        self._interrupted.set()
        group, self._group = self._group, None
        try:
            group.abort()
        except RuntimeError as error:
            logger.warning("NCCL's abort failed: %s", error)


def interface_with(address: str) -> str | None:
    """Name the network interface that has this IP address, if one does."""
    try:
        wanted = str(ipaddress.ip_address(address))
    except ValueError:
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(one.address == wanted for one in found)), None)
