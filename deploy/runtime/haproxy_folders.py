"""Makes HAProxy's folders private on a cluster. Serve gives its admin socket mode 666, in a folder open to all."""

import os

import ray

from lockstep.cluster.haproxy_folder import make_haproxy_folder_private
from lockstep.deploy.errors import ServeError
from lockstep.deploy.runtime.ray_driver import ON_THE_HEAD

_TIMEOUT_S = 120


def head_has_haproxy() -> bool:
    """Serve's controller takes its mode from the head's variables, which need not be this process's."""
    read = ray.remote(num_cpus=0, resources=ON_THE_HEAD)(lambda: os.getenv("RAY_SERVE_ENABLE_HA_PROXY"))
    return bool(ray.get(read.remote()) == "1")


def make_haproxy_folders_private() -> None:
    """Do so on every node, before HAProxy runs there. On a node that joins later, the first replica does it."""
    task = ray.remote(num_cpus=0)(make_haproxy_folder_private)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    try:
        ray.get([task.options(label_selector={"ray.io/node-id": node}).remote() for node in nodes], timeout=_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        raise ServeError(f"cannot make HAProxy's folder private on every node: {error}") from error
