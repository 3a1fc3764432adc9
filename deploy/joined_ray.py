"""Serving on a Ray cluster that was there before, and will be there after."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray import serve

from deploy.app import APPLICATION, running_options
from deploy.custodian import Custodian
from deploy.errors import ServeError, SettingsError
from deploy.haproxy_folders import head_has_haproxy, make_haproxy_folders_private
from deploy.listening import HAPROXY_HAS_NO_TLS, check_same_grpc, check_same_http
from deploy.ray_driver import ON_THE_HEAD, join_cluster
from deploy.settings import Settings


@contextmanager
def joined_ray(address: str, settings: Settings) -> Iterator[None]:
    """Whatever is deployed inside is taken down at the end, or when this process dies."""
    join_cluster(address)
    taken = ServeError(f"the cluster at {address} already has a {APPLICATION} server: stop it, or let it drain")
    if head_has_haproxy():
        if settings.ssl_certfile:
            raise SettingsError(HAPROXY_HAS_NO_TLS)
        make_haproxy_folders_private()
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
