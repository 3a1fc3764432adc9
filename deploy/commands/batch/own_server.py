"""A server for one batch: in this process, with its ranks in child processes or on a Ray cluster."""

import ctypes
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import httpx

from lockstep.cluster.controller.controller import StartupError
from lockstep.cluster.group.launcher import Launcher
from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.deploy.commands.batch.origin import Origins
from lockstep.deploy.commands.batch.sender import Target
from lockstep.deploy.commands.clients.server import Server
from lockstep.deploy.config.fingerprint import take_fingerprint
from lockstep.deploy.config.server import ServerConfig, configure_server, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import ServeError, SettingsError
from lockstep.deploy.runtime.embedded import embed
from lockstep.workers.loading.hub import identify_weights


def require_same_model(settings: Settings, origins: Origins, output: str) -> None:
    """Raise `SettingsError` for another model or other settings, before any weights are downloaded or loaded."""
    model = inspect_model(settings, download_weights=False)
    weights = "dummy" if settings.load_format == "dummy" else identify_weights(model.source, settings.load_format)
    names = [*settings.served_model_name, settings.model]
    origins.require({"model": names[0]} | take_fingerprint(settings, model, weights), names, output)


@contextmanager
def find_room(settings: Settings) -> Iterator[tuple[ServerConfig, list[Launcher]]]:
    """Check the model, and give each group a launcher."""
    settings = settings.model_copy(update={"max_data_parallel_size": None})  # Keep no room for autoscaling.
    if (address := settings.cluster_address) is None:
        model, gpus = inspect_model(settings, download_weights=True), _count_local_gpus()
        blueprint = configure_server(settings, model, gpus, one_host=True)
        yield blueprint, local_launchers(blueprint, settings.data_parallel_size, gpus)
        return
    if address.startswith("ray://"):
        raise SettingsError(f"ranks cannot reach a Ray Client at {address}: use `ray job submit -- lockstep batch`")
    model = inspect_model(settings, download_weights=False)

    import ray

    from lockstep.cluster.group.ray_launcher import RayLauncher, collective_environment
    from lockstep.deploy.runtime.ray_driver import count_gpus, join_cluster

    join_cluster(address)
    try:
        # This driver owns the placement groups and the actors, so Ray frees them however it ends.
        blueprint = configure_server(settings, model, count_gpus())
        groups = range(settings.data_parallel_size)
        yield blueprint, [RayLauncher(blueprint.group, collective_environment()) for _ in groups]
    finally:
        ray.shutdown()


def local_launchers(blueprint: ServerConfig, groups: int, gpus: int) -> list[Launcher]:
    size = blueprint.group.size
    if blueprint.group.worker.device != "cuda":
        return [ProcessLauncher() for _ in range(groups)]
    if size * groups > gpus:
        raise SettingsError(
            f"{size * groups} ranks need {size * groups} GPUs, but this machine has {gpus}: "
            "lower --tensor-parallel-size or --data-parallel-size, or pass --device cpu"
        )
    return [ProcessLauncher(list(range(group * size, (group + 1) * size))) for group in range(groups)]


@asynccontextmanager
async def own_server(blueprint: ServerConfig, launchers: list[Launcher]) -> AsyncIterator[Target]:
    # It has no HTTP port to guard, and the output is its log of requests.
    blueprint = replace(blueprint, ingress=replace(blueprint.ingress, api_keys=[], log_requests=False))
    # Twice what can run, so that a seat is never empty while the next line is tokenized.
    concurrency = min(2 * blueprint.engine.max_num_seqs * len(launchers), blueprint.router.max_waiting_seqs)
    try:
        async with embed(blueprint, launchers) as embedded:
            transport = httpx.ASGITransport(embedded.app, raise_app_exceptions=False)  # A bug fails its line alone.
            yield Target(Server("http://localhost", name="the model"), concurrency, transport)
    except StartupError as error:
        raise ServeError(f"could not start: {error}") from error


def _count_local_gpus() -> int:
    """Ask the driver, which heeds CUDA_VISIBLE_DEVICES. Importing torch for this would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
