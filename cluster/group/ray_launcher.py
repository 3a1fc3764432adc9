"""Ranks as Ray actors in a placement group that the controller owns.

Ray moves the bundles of a lost node when there is room again, and an actor launched into one waits until
then. So a seat is a bundle, and the survivors' bundles are never disturbed.

On one node's CPUs, a seat needs nothing from Ray but its room. So once there is a fork server, that fills it.
"""

import asyncio
import os
from typing import Any, cast

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lockstep.cluster.group.advice import explain_no_seats
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.forking import ForkedProcess, ForkServerLink
from lockstep.cluster.killing import kill_actor
from lockstep.workers.protocol.messages import Hello, Invitation
from lockstep.workers.rank.actor import Worker

_FORWARDED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_")


def collective_environment() -> dict[str, str]:
    """Return this process's settings for the collective libraries, which the ranks must get too."""
    return {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_PREFIXES)}


class ActorProcess:
    def __init__(self, invitation: Invitation, options: dict[str, Any]) -> None:
        self._actor = cast(Any, ray.remote(Worker)).options(**options).remote()
        self._run = self._actor.run.remote(invitation)

    async def wait(self) -> str:
        try:
            await self._run
        except ray.exceptions.RayError as error:
            return " ".join(str(error).split())
        return "it returned"

    async def kill(self, hello: Hello | None) -> None:
        if hello is None:
            ray.kill(self._actor)
        else:
            await kill_actor(self._actor, hello.node_id, hello.pid, hello.started_at)


class RayLauncher:
    def __init__(self, config: GroupConfig, environment: dict[str, str]) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self._size, self._stages = config.size, config.worker.stages
        self._resource = "GPU" if config.worker.device == "cuda" else "CPU"
        self._amount = 1 if self._resource == "GPU" else config.threads_per_rank or 1
        if self._resource == "GPU":
            environment = environment | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        # Asking for an environment rules out the processes that Ray has already started, so only if it differs.
        inherited = self._resource == "CPU" and len(ray.nodes()) == 1 and environment.items() <= os.environ.items()
        self._options = {} if inherited or not environment else {"runtime_env": {"env_vars": environment}}
        self._groups: list[PlacementGroup] = []
        self._bundles = self._reserve(config.size)
        self._fork_server: ForkServerLink | None = None
        if inherited and config.spares != 0:
            context = ray.get_runtime_context()
            setting = environment, context.get_runtime_env_string()
            self._fork_server = ForkServerLink(config.worker, context.get_node_id(), self.host, setting)

    def launch(self, seat: int, invitation: Invitation) -> ActorProcess | ForkedProcess:
        if self._fork_server is not None and self._fork_server.is_usable and len(ray.nodes()) == 1:
            group = self._bundles[seat][0]
            return ForkedProcess(self._fork_server, invitation, lambda: _is_placed(group))
        resources = {"num_cpus": 0, f"num_{self._resource.lower()}s": self._amount}
        strategy = PlacementGroupSchedulingStrategy(*self._bundles[seat])
        return ActorProcess(invitation, {**self._options, **resources, "scheduling_strategy": strategy})

    def launch_spare(self, node_id: str, invitation: Invitation) -> ActorProcess:
        if self._fork_server is not None:
            asyncio.get_running_loop().run_in_executor(None, self._fork_server.start)
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return ActorProcess(invitation, {**self._options, "num_cpus": 0, "scheduling_strategy": strategy})

    def retire(self, seat: int) -> None:
        """The old bundle stays reserved, so that Ray cannot hand the same device back."""
        (self._bundles[seat],) = self._reserve(1)

    def settle_for(self, seats: int) -> bool:
        """Ray first places a group whole or not at all, so the seats that can be done without get one each."""
        whole, *others = self._groups
        if others or seats == self._size or placement_group_table(whole)["state"] != "PENDING":
            return False
        remove_placement_group(self._groups.pop())
        self._bundles = self._reserve(seats) + [self._reserve(1)[0] for _ in range(seats, self._size)]
        return True

    def describe_room(self) -> str:
        total, free = (r.get(self._resource, 0) for r in (ray.cluster_resources(), ray.available_resources()))
        return explain_no_seats(self._resource, self._size, self._amount, total=total, free=free, stages=self._stages)

    def close(self) -> None:
        if self._fork_server is not None:
            self._fork_server.close()
        for group in self._groups:
            remove_placement_group(group)

    def _reserve(self, count: int) -> list[tuple[PlacementGroup, int]]:
        self._groups.append(placement_group([{self._resource: self._amount}] * count, strategy="PACK"))
        return [(self._groups[-1], index) for index in range(count)]


def _is_placed(group: PlacementGroup) -> bool:
    return bool(placement_group_table(group)["state"] == "CREATED")
