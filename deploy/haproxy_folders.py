"""Makes HAProxy's folders private on a cluster. Serve gives its admin socket mode 666, in a folder open to all."""

import os
from pathlib import Path

import ray

from deploy.errors import ServeError
from deploy.ray_driver import ON_THE_HEAD

_TIMEOUT_S = 120


def head_has_haproxy() -> bool:
    """Serve's controller takes its mode from the head's variables, which need not be this process's."""
    read = ray.remote(num_cpus=0, resources=ON_THE_HEAD)(lambda: os.getenv("RAY_SERVE_ENABLE_HA_PROXY"))
    return bool(ray.get(read.remote()) == "1")


def make_haproxy_folders_private() -> None:
    """Do so on every node, whether or not HAProxy runs there yet. Serve keeps the mode of a folder that exists."""
    task = ray.remote(num_cpus=0)(_make_private_here)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    try:
        ray.get([task.options(label_selector={"ray.io/node-id": node}).remote() for node in nodes], timeout=_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        raise ServeError(f"cannot make HAProxy's folder private on every node: {error}") from error


def _make_private_here() -> None:
    from ray.serve._private import constants  # They are read from this node's variables.

    for path in (constants.RAY_SERVE_HAPROXY_SOCKET_PATH, constants.RAY_SERVE_HAPROXY_CONFIG_FILE_LOC):
        folder = Path(path).parent / ray.get_runtime_context().get_node_id()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
