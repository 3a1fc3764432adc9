"""What any driver asks of Ray, whether or not it goes on to use Serve."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from lockstep.deploy.errors import ServeError

ON_THE_HEAD = {"node:__internal_head__": 0.001}


@contextmanager
def ray_driver(address: str) -> Iterator[int]:
    """Be a driver of the cluster at `address`, and yield its number of GPUs."""
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ServeError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield count_gpus()
    finally:
        ray.shutdown()


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0
