"""Serving on a Ray cluster that was there before, and will be there after."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray import serve

from deploy.app import APPLICATION, ON_THE_HEAD, running_options
from deploy.custodian import Custodian
from deploy.errors import ServeError, SettingsError
from deploy.listening import HAPROXY_HAS_NO_TLS, check_same_grpc, check_same_http
from deploy.ray_driver import join_cluster
from deploy.settings import Settings


@contextmanager
def joined_ray(address: str, settings: Settings) -> Iterator[None]:
    """Whatever is deployed inside is taken down at the end, or when this process dies."""
    join_cluster(address)
    taken = ServeError(f"the cluster at {address} already has a {APPLICATION} server: stop it, or let it drain")
    if settings.ssl_certfile and _head_has_haproxy():
        raise SettingsError(HAPROXY_HAS_NO_TLS)
    if (running := running_options()) is not None:
        check_same_http(running.http, settings)
        check_same_grpc(running.grpc, settings)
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


def _head_has_haproxy() -> bool:
    """Serve's controller takes its mode from the head's variables, which need not be this process's."""
    read = ray.remote(num_cpus=0, resources=ON_THE_HEAD)(lambda: os.getenv("RAY_SERVE_ENABLE_HA_PROXY"))
    return bool(ray.get(read.remote()) == "1")
