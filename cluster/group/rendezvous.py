"""Where the ranks of one epoch meet: each stage's collective, and the links from each stage to the next."""

from dataclasses import replace

from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.rank_link import RankLink
from lockstep.workers.protocol.messages import CollectiveName, Host, Hosting, HostLink, Join
from lockstep.workers.protocol.parallel import ParallelLayout

_LOOPBACK = "127.0.0.1"


class Rendezvous:
    def __init__(self, config: GroupConfig, layout: ParallelLayout, ranks: list[RankLink]) -> None:
        self._config, self._ranks, self._width = config, ranks, layout.tensor_size
        self._stages = [[ranks[rank] for rank in layout.ranks_of(stage)] for stage in range(layout.stages)]

    @property
    def collective(self) -> CollectiveName:
        """The slowest that any stage uses."""
        return min(map(self._collective_of, self._stages), key=lambda name: name == "shm")

    async def open(self, epoch: int, num_blocks: int) -> list[Join]:
        """Have the ranks open the places to meet at, and return each one's command to go there."""
        ranks, width, joins = self._ranks, self._width, list[Join]()
        for link in ranks if ranks[1:] else ():
            link.collective_host = _host_of(link, ranks)
        inlets = [(await link.call(HostLink(_host_of(link, ranks)), Hosting)).address for link in ranks[width:]]
        links = [*[None] * width, *inlets, *[None] * width]
        for stage in self._stages:
            collective, address = self._collective_of(stage), ""
            if stage[1:]:
                address = (await stage[0].call(Host(epoch, collective, _host_of(stage[0], ranks)), Hosting)).address
            for link in stage:
                join = Join(epoch, collective, address, num_blocks, _host_of(link, ranks))
                before, after = links[len(joins)], links[len(joins) + width]
                joins.append(replace(join, on_one_node=_on_one_node(stage), previous_link=before, next_link=after))
        return joins

    def _collective_of(self, stage: list[RankLink]) -> CollectiveName:
        worker = self._config.worker
        if worker.device == "cuda":
            return "nccl"
        may_share_memory = self._config.collective == "auto" and "all_reduce" in worker.kernels
        return "shm" if _on_one_node(stage) and may_share_memory else "gloo"


def bound_to_other_interface(config: GroupConfig, ranks: list[RankLink]) -> list[RankLink]:
    """NCCL chooses its interface once in a process, and a group can move between one node and several."""
    if config.worker.device != "cuda" or len(ranks) == 1:
        return []
    return [link for link in ranks if link.collective_host not in (None, _host_of(link, ranks))]


def _on_one_node(ranks: list[RankLink]) -> bool:
    return len({link.hello.node_id for link in ranks}) == 1


def _host_of(link: RankLink, ranks: list[RankLink]) -> str:
    """The store and the collectives have no authentication, so they listen no wider than the group reaches."""
    return _LOOPBACK if _on_one_node(ranks) else link.hello.node_address
