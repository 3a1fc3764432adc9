"""Makes HAProxy's folder private on this node. Serve gives the admin socket in it mode 666."""

from pathlib import Path

import ray


def make_haproxy_folder_private() -> None:
    """Call this in a Ray worker, whether or not HAProxy runs here yet. Serve keeps the mode of a folder that exists."""
    from ray.serve._private import constants  # They are read from this node's variables.

    if not constants.RAY_SERVE_ENABLE_HA_PROXY:
        return
    for path in (constants.RAY_SERVE_HAPROXY_SOCKET_PATH, constants.RAY_SERVE_HAPROXY_CONFIG_FILE_LOC):
        folder = Path(path).parent / ray.get_runtime_context().get_node_id()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
