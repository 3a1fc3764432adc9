"""Ranks as Ray actors in the seats of `ray_seats`.

On one node's CPUs, a seat needs nothing from Ray but its room. So once there is a fork server, that fills it.
"""

import asyncio
import os
from collections.abc import Callable
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lockstep.cluster.group.advice import explain_no_seats
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.forking import ForkedProcess, ForkServerLink
from lockstep.cluster.group.launcher import Process
from lockstep.cluster.group.ray_seats import Seats, is_placed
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


class DeferredProcess:
    """Is launched once it is known which bundle its seat is."""

    def __init__(self, seats: Seats, launch: Callable[[], Process]) -> None:
        self._process: Process | None = None
        self._launching = asyncio.create_task(self._launch(seats, launch))

    async def wait(self) -> str:
        try:
            process = await asyncio.shield(self._launching)
        except Exception as error:  # Whatever Ray's trouble, the seat is tried again.
            return f"its seat could not be placed: {error!r}"
        return await process.wait()

    async def kill(self, hello: Hello | None) -> None:
        self._launching.cancel()
        if self._process is not None:
            await self._process.kill(hello)

    async def _launch(self, seats: Seats, launch: Callable[[], Process]) -> Process:
        await seats.arrange()
        self._process = launch()
        return self._process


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
        self._seats = Seats(self._resource, self._amount, self._size, self._stages, config.worker.model.name)
        self._fork_server: ForkServerLink | None = None
        if inherited and config.spares != 0:
            context = ray.get_runtime_context()
            setting = environment, context.get_runtime_env_string()
            self._fork_server = ForkServerLink(config.worker, context.get_node_id(), self.host, setting)

    def launch(self, seat: int, invitation: Invitation) -> Process:
        if not self._seats.are_arranged:
            return DeferredProcess(self._seats, lambda: self.launch(seat, invitation))
        if self._fork_server is not None and self._fork_server.is_usable and len(ray.nodes()) == 1:
            group = self._seats.bundles[seat][0]
            return ForkedProcess(self._fork_server, invitation, lambda: is_placed(group))
        resources = {"num_cpus": 0, f"num_{self._resource.lower()}s": self._amount}
        strategy = PlacementGroupSchedulingStrategy(*self._seats.bundles[seat])
        return ActorProcess(invitation, {**self._options, **resources, "scheduling_strategy": strategy})

    def launch_spare(self, node_id: str, invitation: Invitation) -> ActorProcess:
        if self._fork_server is not None:
            asyncio.get_running_loop().run_in_executor(None, self._fork_server.start)
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return ActorProcess(invitation, {**self._options, "num_cpus": 0, "scheduling_strategy": strategy})

    def note_ranks(self, node_ids: list[str]) -> None:
        if self._stages > 1:
            stage_size = len(node_ids) // self._stages
            asyncio.get_running_loop().run_in_executor(None, self._seats.homes.record, node_ids, stage_size)

    def retire(self, seat: int) -> None:
        self._seats.retire(seat)

    def settle_for(self, seats: int) -> bool:
        return self._seats.settle_for(seats)

    def describe_room(self) -> str:
        total, free = (r.get(self._resource, 0) for r in (ray.cluster_resources(), ray.available_resources()))
        return explain_no_seats(self._resource, self._size, self._amount, total=total, free=free, stages=self._stages)

    def close(self) -> None:
        if self._fork_server is not None:
            self._fork_server.close()
        self._seats.release()
