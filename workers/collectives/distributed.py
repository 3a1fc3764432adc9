"""Collectives through torch.distributed: NCCL between GPUs, gloo between CPU hosts.

Each epoch has a store and a process group of its own, and torch's global group is never touched, so
nothing of a broken epoch is in the way of the next.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore

from lockstep.workers.collectives.nccl import NcclGroup
from lockstep.workers.collectives.self_test import SelfTest, SelfTestError
from lockstep.workers.collectives.symmetric import SymmetricBuffer, agree_on_buffer
from lockstep.workers.errors import AbortedError, CollectiveError
from lockstep.workers.protocol.connection import listen_on
from lockstep.workers.watch import Watch

_POLL = timedelta(milliseconds=20)


def host_store(host: str) -> tuple[Store, str]:
    """Open an epoch's store on a free port of `host` alone, and return it with its address."""
    listener = listen_on(host)
    port = listener.getsockname()[1]
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, f"{host}:{port}"


class DistributedCollective:
    """On CPUs a call returns with its result. On GPUs it is queued on the current stream.

    Making one runs a self-test, so a group that cannot work fails here, with the likely cause.
    """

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
        symmetric_bytes: int | None = None,
        broadcasts: bool = False,
    ) -> None:
        """`symmetric_bytes` is the largest sum that this rank would make in symmetric memory. All give one, or none."""
        self._symmetric_bytes, self._broadcasts = symmetric_bytes, broadcasts
        self._symmetric: SymmetricBuffer | None = None
        self._world_size, self._device = world_size, device
        self._fixed_order = deterministic or device.type != "cuda"
        self._watch = watch
        self._timeout_s = timeout_s
        self._gloo: Any = None
        self._nccl = NcclGroup(own_host, device, watch) if device.type == "cuda" else None
        test = SelfTest(rank, world_size, own_host, device, watch, timeout_s)
        try:
            self._run_watched(lambda: self._connect(address, own_host, rank, test), test)
        except BaseException:
            self.close()
            raise

    @property
    def has_symmetric_memory(self) -> bool:
        return self._symmetric is not None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over ranks, perhaps in `x`."""
        if self._nccl is not None and not self._fixed_order:
            if self._symmetric is None:
                self._nccl.all_reduce(x)
            else:
                self._symmetric.all_reduce(x, self._nccl.all_reduce)
            return x
        # A ring would add in an order that depends on the size of the batch.
        total, *others = self.all_gather(x).unbind()
        for other in others:
            total += other
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        """Return [ranks, *x.shape]."""
        parts = x.new_empty((self._world_size, *x.shape))
        if self._nccl is not None:
            self._nccl.all_gather(parts, x.contiguous())
        else:
            self._finish(self._gloo.allgather([list(parts)], [x.contiguous()]))
        return parts

    def gather_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Return [rows, sum of widths], where rank r gives the next `widths[r]` columns."""
        parts = self.all_gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Fill every rank's `x` with that of rank 0."""
        if self._nccl is not None:
            self._nccl.broadcast(x)
        else:
            self._finish(self._gloo.broadcast([x]))

    def interrupt(self) -> None:
        """Begin to stop what is queued on the GPU, without waiting. No call may follow but `close`."""
        if self._nccl is not None:
            self._nccl.interrupt()

    def close(self) -> None:
        if self._nccl is not None:
            self._nccl.close()
            self._symmetric = None
            return
        groups, self._gloo = [self._gloo], None
        # Gloo's destructor waits for its operations, which a frozen peer holds up until they time out.
        threading.Thread(target=groups.clear, name="collective-close", daemon=True).start()

    def _connect(self, address: str, own_host: str, rank: int, test: SelfTest) -> None:
        host, port = address.rsplit(":", 1)
        timeout = timedelta(seconds=self._timeout_s)
        store = TCPStore(host, int(port), timeout=timeout, wait_for_workers=False)
        test.call_roll(store)
        if self._nccl is not None:
            self._nccl.connect(store, rank, self._world_size, timeout)
        else:
            # Left to itself gloo listens wherever the host's name resolves to, which is often loopback.
            library: Any = dist
            options = library.ProcessGroupGloo._Options()
            options._devices = [library.ProcessGroupGloo.create_device(hostname=own_host)]
            options._timeout = timeout
            self._gloo = library.ProcessGroupGloo(store, rank, self._world_size, options)
        test.exchange(self.all_gather, self.all_reduce)
        if self._broadcasts:
            test.pass_on(self.broadcast)
        if self._nccl is not None and self._symmetric_bytes is not None and not self._fixed_order:
            self._symmetric = agree_on_buffer(
                self._symmetric_bytes,
                self._device,
                self._nccl.allocate,
                self._nccl.all_reduce,
                self.all_gather,
            )

    def _run_watched(self, blocking: Callable[[], None], test: SelfTest) -> None:
        """Run a call that cannot be interrupted on a thread that can be left behind."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                blocking()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="collective-connect", daemon=True)
        thread.start()
        deadline = time.monotonic() + self._timeout_s
        try:
            while thread.is_alive():
                self._check(deadline)
                thread.join(_POLL.total_seconds())
            outcome.result()
        except (AbortedError, SelfTestError):
            raise
        except Exception as error:
            self._watch.check()
            raise test.explain(error) from error

    def _finish(self, work: Any) -> None:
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
