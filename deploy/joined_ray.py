"""Serving on a Ray cluster that was there before, and will be there after."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray import serve
from ray.serve.context import _get_global_client

from deploy.app import APPLICATION, ON_THE_HEAD
from deploy.custodian import Custodian
from deploy.errors import ServeError, SettingsError
from deploy.ray_driver import join_cluster
from deploy.settings import LOOPBACK, Settings


@contextmanager
def joined_ray(address: str, settings: Settings) -> Iterator[None]:
    """Whatever is deployed inside is taken down at the end, or when this process dies."""
    join_cluster(address)
    taken = ServeError(f"the cluster at {address} already has a {APPLICATION} server: stop it, or let it drain")
    if (running := _get_global_client(raise_if_no_controller_running=False)) is not None:
        _check_same_address(running.http_config.host, running.http_config.port, settings)
        if APPLICATION in serve.status().applications:
            raise taken
    name = {"name": "custodian", "namespace": APPLICATION, "lifetime": "detached"}
    actor = cast(Any, ray.remote(Custodian)).options(**name, num_cpus=0, resources=ON_THE_HEAD)
    try:
        custodian = actor.remote(APPLICATION, settings.shutdown_timeout, running is None)
    except ValueError:  # The name is taken.
        raise taken from None
    try:
        alive = custodian.never.remote()
        ray.get(custodian.watch.remote([alive]))
        try:
            yield
        finally:
            ray.get(custodian.retire.remote(0))
    finally:
        ray.kill(custodian)
        ray.shutdown()


def _check_same_address(host: str | None, port: int, settings: Settings) -> None:
    """A Serve that is already running keeps its own address, which may be more public than the one asked for."""
    if port != settings.port or (host != settings.host and not {host, settings.host} <= LOOPBACK):
        raise SettingsError(
            f"Ray Serve already listens on {host}:{port} in this cluster, not on {settings.host}:{settings.port}: "
            f"pass --host {host} --port {port}, or run `serve shutdown` first"
        )
