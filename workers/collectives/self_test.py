"""The test that a new group takes before it serves, and the diagnosis when it fails."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from lockstep.workers.errors import CollectiveError
from lockstep.workers.watch import Watch

_POLL_S = 0.005
_SIZES = {"cpu": (256,), "cuda": (256, 4 * 2**20)}
"""In values. NCCL sends small and large messages by different paths, and one can fail without the other."""

Stage = Literal["reaching the store", "waiting for the others", "connecting", "exchanging data"]


class SelfTestError(CollectiveError):
    """Its message names the ranks and the likely cause."""


class Member(NamedTuple):
    host: str
    gpu: str | None = None
    """Its UUID."""
    nccl: str | None = None
    """The version."""
    may_share_gpu: bool = False

    @classmethod
    def of(cls, host: str, device: torch.device) -> "Member":
        if device.type != "cuda":
            return cls(host)
        version = ".".join(map(str, torch.cuda.nccl.version()))
        may_share = "NCCL_HOSTID" in os.environ or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        return cls(host, f"GPU-{torch.cuda.get_device_properties(device).uuid}", version, may_share)


class SelfTest:
    """One thread takes the test, and may get stuck. Another can ask it to `explain` at any time."""

    def __init__(
        self, rank: int, world_size: int, host: str, device: torch.device, watch: Watch, timeout_s: float
    ) -> None:
        self._rank, self._world_size, self._device, self._watch = rank, world_size, device, watch
        self._deadline = time.monotonic() + timeout_s
        self._members = {rank: Member.of(host, device)}
        self._stage: Stage = "reaching the store"

    def call_roll(self, store: Store) -> None:
        """Wait until every rank has said who it is. NCCL and gloo would wait too, but not say for whom."""
        store.set(f"member/{self._rank}", json.dumps(self._members[self._rank]))
        self._stage = "waiting for the others"
        while True:
            for rank in self._absent():
                if store.check([f"member/{rank}"]):
                    self._members = self._members | {rank: Member(*json.loads(store.get(f"member/{rank}")))}
            if not self._absent():
                break
            self._watch.check()
            if time.monotonic() > self._deadline:
                raise TimeoutError("a peer did not arrive in time")
            time.sleep(_POLL_S)
        check_members(self._members)
        self._stage = "connecting"

    def exchange(self, all_gather: Callable[[Tensor], Tensor], all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Gather and sum small whole numbers, which differ by rank and by place and add up exactly."""
        self._stage = "exchanging data"
        for size in _SIZES[self._device.type]:
            pattern = torch.arange(size, dtype=torch.float32, device=self._device) % 251
            sent = [pattern + rank + 1 for rank in range(self._world_size)]
            gathered = all_gather(sent[self._rank])
            garbled = [rank for rank, part in enumerate(sent) if not torch.equal(gathered[rank], part)]
            if garbled:
                raise self._failure(f"the data of {_name(garbled, self._members)} arrived changed")
            if not torch.equal(all_reduce(sent[self._rank].clone()), torch.stack(sent).sum(0)):
                raise self._failure(f"a sum of {size} values came out wrong")

    def pass_on(self, broadcast: Callable[[Tensor], None]) -> None:
        """NCCL connects the path of each kind of collective at its first use."""
        for size in _SIZES[self._device.type]:
            pattern = torch.arange(size, dtype=torch.float32, device=self._device) % 251
            broadcast(own := pattern + self._rank)
            if not torch.equal(own, pattern):
                raise self._failure(f"a broadcast of {size} values arrived changed")

    def explain(self, error: Exception) -> SelfTestError:
        return self._failure(" ".join(str(error).split("\nException raised")[0].split()))

    def _absent(self) -> list[int]:
        return [rank for rank in range(self._world_size) if rank not in self._members]

    def _failure(self, what: str) -> SelfTestError:
        members = self._members
        if self._stage == "reaching the store":
            cause = "rank 0 has died, or a firewall is between the hosts"
        elif absent := self._absent():
            cause = f"{_name(absent, members)} died, or cannot reach rank 0"
        else:
            cause = likely_cause(members, self._stage)
        return SelfTestError(
            f"the ranks could not connect: rank {self._rank} was {self._stage} ({what}). "
            f"Present: {_name(members, members)}. Likely cause: {cause}"
        )


def check_members(members: dict[int, Member]) -> None:
    """Refuse a group that NCCL would refuse, or hang in."""
    if len({member.nccl for member in members.values()}) > 1:
        versions = ", ".join(f"rank {rank} has {member.nccl}" for rank, member in sorted(members.items()))
        raise SelfTestError(f"the ranks' NCCL versions differ ({versions}): use one image on every node")
    sharers = defaultdict(list)
    for rank, member in members.items():
        if member.gpu is not None and not member.may_share_gpu:
            sharers[member.gpu].append(rank)
    for ranks in sharers.values():
        if len(ranks) > 1:
            raise SelfTestError(
                f"{_name(ranks, members)} have the same GPU: give each its own, and check CUDA_VISIBLE_DEVICES"
            )


def likely_cause(members: dict[int, Member], stage: Stage) -> str:
    on_gpus = any(member.gpu for member in members.values())
    if len({member.host for member in members.values()}) > 1:
        cause = "a firewall between the hosts, which must reach each other on every port"
        if on_gpus:
            cause += ", the wrong interface (set NCCL_SOCKET_IFNAME), or InfiniBand (try NCCL_IB_DISABLE=1)"
    elif not on_gpus:
        cause = "a rank died"
    elif stage == "connecting":
        cause = "/dev/shm is too small (give the container 1 GiB or more), or a GPU has no memory left"
    else:
        cause = (
            "copies between the GPUs fail, as they do with PCIe ACS or an IOMMU on (try NCCL_P2P_DISABLE=1), "
            "or /dev/shm is too small"
        )
    return f"{cause}. NCCL_DEBUG=INFO shows more" if on_gpus else cause


def _name(ranks: Iterable[int], members: dict[int, Member]) -> str:
    def place(member: Member) -> str:
        return f" ({member.host}, {member.gpu})" if member.gpu else f" ({member.host})"

    return ", ".join(f"rank {rank}{place(members[rank]) if rank in members else ''}" for rank in sorted(ranks))
