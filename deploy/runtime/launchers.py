"""Where the ranks of an embedded server run: in child processes, or on the Ray cluster that the settings name."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.group.launcher import Launcher
from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.deploy.config.machine import local_gpus
from lockstep.deploy.config.server import ServerConfig
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.deploy.runtime.assembly import assemble


@contextmanager
def assemble_with_launchers(settings: Settings) -> Iterator[tuple[ServerConfig, list[Launcher]]]:
    """Yield the arguments of `embed`. This blocks, for a download perhaps, so enter it outside an event loop."""
    settings = settings.model_copy(update={"max_data_parallel_size": None})  # Keep no room for autoscaling.
    address, groups = settings.cluster_address, range(settings.data_parallel_size)
    if address is None:
        with assemble(settings, nullcontext(local_gpus().number), is_local=True) as config:
            yield config, [_process_launcher(config.group, index) for index in groups]
    elif address.startswith("ray://"):
        raise SettingsError(f"ranks cannot reach a Ray Client at {address}: use `ray job submit -- lockstep batch`")
    else:
        from lockstep.cluster.group.ray_launcher import RayLauncher, collective_environment
        from lockstep.deploy.runtime.ray_driver import ray_driver

        # This driver owns the placement groups and the actors, so Ray frees them however it ends.
        with assemble(settings, ray_driver(address), is_local=False) as config:
            yield config, [RayLauncher(config.group, collective_environment()) for _ in groups]


def _process_launcher(group: GroupConfig, index: int) -> ProcessLauncher:
    devices = range(index * group.size, (index + 1) * group.size)
    return ProcessLauncher(list(devices) if group.worker.device == "cuda" else None)
