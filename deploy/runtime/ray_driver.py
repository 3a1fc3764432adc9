"""What any driver asks of Ray, whether or not it goes on to use Serve."""

import logging

import ray

from lockstep.deploy.errors import ServeError

ON_THE_HEAD = {"node:__internal_head__": 0.001}


def join_cluster(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ServeError(f"cannot join the Ray cluster at {address}: {error}") from error


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0
