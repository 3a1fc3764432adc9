"""Collectives through torch.distributed: NCCL between GPUs, gloo between CPU hosts.

Each epoch has a store and a process group of its own, and torch's global group is never touched, so
nothing of a broken epoch is in the way of the next.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from workers.errors import CollectiveError
from workers.watch import Watch

T = TypeVar("T")

_POLL = timedelta(milliseconds=20)


def host_store(host: str) -> tuple[dist.Store, str]:
    """Open an epoch's store on a free port of `host` alone, and return it with its address."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server((str(address[0]), 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, f"{host}:{port}"


class DistributedCollective:
    """On CPUs a call returns with its result. On GPUs it is queued on the current stream."""

    def __init__(
        self,
        *,
        address: str,
        own_host: str,
        rank: int,
        world_size: int,
        device: torch.device,
        watch: Watch,
        timeout_s: float,
        deterministic: bool = False,
    ) -> None:
        self._fixed_order = deterministic or device.type != "cuda"
        self._world_size = world_size
        self._on_gpu = device.type == "cuda"
        self._watch = watch
        self._timeout_s = timeout_s
        self._group: Any = self._run_watched(lambda: self._connect(address, own_host, rank, device))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over ranks, perhaps in `x`."""
        if not self._fixed_order:
            self._finish(self._group.allreduce([x]))
            return x
        # A ring would add in an order that depends on the size of the batch.
        total, *others = self.all_gather(x)
        for other in others:
            total += other
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        """Return [ranks, *x.shape]."""
        parts = x.new_empty((self._world_size, *x.shape))
        self._finish(self._group.allgather([list(parts)], [x.contiguous()]))
        return parts

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Return [rows, sum of widths], where rank r gives the next `widths[r]` columns."""
        parts = self.all_gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def close(self) -> None:
        groups, self._group = [self._group], None
        if self._on_gpu:
            groups[0].abort()
        # Gloo's destructor waits for its operations, which a frozen peer holds up until they time out.
        threading.Thread(target=groups.clear, name="collective-close", daemon=True).start()

    def _connect(self, address: str, own_host: str, rank: int, device: torch.device) -> Any:
        host, port = address.rsplit(":", 1)
        timeout = timedelta(seconds=self._timeout_s)
        store = dist.TCPStore(host, int(port), timeout=timeout, wait_for_workers=False)
        library: Any = dist
        if self._on_gpu:
            # By default an NCCL error ends the process, and with it the weights that recovery wants to keep.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
            torch.cuda.set_device(device)
            options = library.ProcessGroupNCCL.Options()
            options._timeout = timeout
            group = library.ProcessGroupNCCL(store, rank, self._world_size, options)
            group.eager_connect_single_device(device)
            return group
        # Left to itself gloo listens wherever the host's name resolves to, which is often loopback.
        options = library.ProcessGroupGloo._Options()
        options._devices = [library.ProcessGroupGloo.create_device(hostname=own_host)]
        options._timeout = timeout
        return library.ProcessGroupGloo(store, rank, self._world_size, options)

    def _run_watched(self, blocking: Callable[[], T]) -> T:
        """Run a call that cannot be interrupted on a thread that can be left behind."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(blocking())
            except Exception as error:
                outcome.set_exception(CollectiveError(f"the ranks could not connect: {error}"))

        thread = threading.Thread(target=run, name="collective-connect", daemon=True)
        thread.start()
        deadline = time.monotonic() + self._timeout_s
        while thread.is_alive():
            self._check(deadline)
            thread.join(_POLL.total_seconds())
        return outcome.result()

    def _finish(self, work: Any) -> None:
        if self._on_gpu:
            work.wait()
            return
        deadline = time.monotonic() + self._timeout_s
        while not work.is_completed():
            self._check(deadline)
            try:
                work.wait(_POLL)
            except RuntimeError:
                continue  # Either still running, or failed and reported below.
        try:
            work.wait()
        except RuntimeError as error:
            raise CollectiveError(f"gloo lost a peer: {error}") from error

    def _check(self, deadline: float) -> None:
        self._watch.check()
        if time.monotonic() > deadline:
            raise CollectiveError(f"a peer did not arrive within {self._timeout_s:g} s")
