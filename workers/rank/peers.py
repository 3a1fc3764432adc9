"""A rank's connections for one epoch: the collective of its stage, and its links to the stages on either side."""

from typing import TYPE_CHECKING, Any

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.collectives.interface import Collective, StageLink
from lockstep.workers.collectives.shared_memory import new_segment_path
from lockstep.workers.collectives.socket_link import LinkListener, SocketLink
from lockstep.workers.protocol.messages import Host, HostLink, Join
from lockstep.workers.protocol.tuning import overrides_for

if TYPE_CHECKING:
    from lockstep.workers.collectives.distributed import DistributedCollective


class Peers:
    """torch is imported only if it is needed, as CPU ranks start seconds sooner without it."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.collective: Collective | None = None
        self.previous_stage: StageLink | None = None
        self.next_stage: StageLink | None = None
        self._stores: list[object] = []
        self._listener: LinkListener | None = None

    def host(self, command: Host) -> str:
        return new_segment_path() if command.collective == "shm" else self._host_store(command.own_host)

    def host_link(self, command: HostLink) -> str:
        if self._context.config.backend != "cpu":
            return self._host_store(command.own_host)
        self._listener = LinkListener(command.own_host)
        return self._listener.address

    def connect(self, command: Join) -> None:
        if self._context.placement.world_size > 1:
            self.collective = self._join_stage(command)
        # A pair connects when both have come. In this order half of the pairs do so at once, and then the rest.
        sides = [self._link_next, self._link_previous]
        for link in sides[:: -1 if self._context.placement.stage % 2 else 1]:
            link(command)

    def close(self) -> None:
        for each in (self.collective, self.previous_stage, self.next_stage, self._listener):
            if each is not None:
                each.close()
        self.collective = self.previous_stage = self.next_stage = self._listener = None
        self._stores = []

    def _host_store(self, host: str) -> str:
        from lockstep.workers.collectives.distributed import host_store

        store, address = host_store(host)
        self._stores.append(store)
        return address

    def _join_stage(self, command: Join) -> Collective:
        context, placement = self._context, self._context.placement
        if command.collective == "shm":
            from lockstep.workers.backends.cpu.backend import CpuBackend

            return CpuBackend.attach(context, command.address)
        largest = None
        if command.collective == "nccl" and context.config.tuning:
            import torch

            tuned = overrides_for(context.config.tuning, torch.cuda.get_device_name(placement.device_index))
            largest = tuned.get("symmetric_bytes", 0) if command.on_one_node else 0
        return self._join(
            command.address, command.own_host, placement.rank, placement.world_size, symmetric_bytes=largest
        )

    def _link_next(self, command: Join) -> None:
        if (address := command.next_link) and self._context.config.backend == "cpu":
            self.next_stage = SocketLink.connect(address, self._context.watch)
        elif address:
            self.next_stage = self._join_pair(address, command.own_host, 0)

    def _link_previous(self, command: Join) -> None:
        if self._listener is not None:
            self.previous_stage = self._listener.accept(self._context.watch, self._context.config.collective_timeout_s)
        elif command.previous_link:
            self.previous_stage = self._join_pair(command.previous_link, command.own_host, 1)

    def _join_pair(self, address: str, own_host: str, rank: int) -> StageLink:
        from lockstep.workers.collectives.broadcast_link import BroadcastLink

        return BroadcastLink(self._join(address, own_host, rank, 2, broadcasts=True))

    def _join(self, address: str, own_host: str, rank: int, world_size: int, **options: Any) -> "DistributedCollective":
        import torch

        from lockstep.workers.collectives.distributed import DistributedCollective

        config, index = self._context.config, self._context.placement.device_index
        return DistributedCollective(
            address=address,
            own_host=own_host,
            rank=rank,
            world_size=world_size,
            device=torch.device("cuda", index) if config.device == "cuda" else torch.device("cpu"),
            watch=self._context.watch,
            timeout_s=config.collective_timeout_s,
            deterministic=config.deterministic,
            **options,
        )
