"""A server for one batch: in this process, with its ranks in child processes or on a Ray cluster."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx

from lockstep.cluster.controller.controller import StartupError
from lockstep.cluster.group.launcher import Launcher
from lockstep.deploy.commands.batch.origin import Origins
from lockstep.deploy.commands.batch.sender import Target
from lockstep.deploy.commands.clients.server import Server
from lockstep.deploy.config.fingerprint import take_fingerprint
from lockstep.deploy.config.model import weights_id
from lockstep.deploy.config.server import ServerConfig, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import ServeError
from lockstep.deploy.runtime.embedded import embed


def require_same_model(settings: Settings, origins: Origins, output: str) -> None:
    """Raise `SettingsError` for another model or other settings, before any weights are downloaded or loaded."""
    model = inspect_model(settings, download_weights=False)
    names = [*settings.served_model_name, settings.model]
    fingerprint = take_fingerprint(settings, model, weights_id(settings, model))
    origins.require({"model": names[0]} | fingerprint, names, output)


@asynccontextmanager
async def own_server(config: ServerConfig, launchers: list[Launcher]) -> AsyncIterator[Target]:
    # It has no HTTP port to guard, and the output is its log of requests.
    config = replace(config, ingress=replace(config.ingress, api_keys=[], log_requests=False))
    # Twice what can run, so that a seat is never empty while the next line is tokenized.
    concurrency = min(2 * config.engine.max_num_seqs * len(launchers), config.router.max_waiting_seqs)
    try:
        async with embed(config, launchers) as embedded:
            transport = httpx.ASGITransport(embedded.app, raise_app_exceptions=False)  # A bug fails its line alone.
            yield Target(Server("http://localhost", name="the model"), concurrency, transport)
    except StartupError as error:
        raise ServeError(f"could not start: {error}") from error
