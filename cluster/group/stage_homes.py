"""Which stages each node last held, kept in Ray's GCS so that it outlives a controller.

A node has the files of its own stages alone, and their kept memory. So a successor must give it the same ones again.
"""

import json

from ray.experimental import internal_kv

_NAMESPACE = b"lockstep stages"


class StageHomes:
    """Its calls wait for the GCS. Where groups share a node, the last to form is the one remembered."""

    def __init__(self, model: str) -> None:
        self._model = model

    def record(self, nodes: list[str], stage_size: int) -> None:
        """Take each rank's node."""
        for node in set(nodes):
            stages = sorted({rank // stage_size for rank, each in enumerate(nodes) if each == node})
            internal_kv._internal_kv_put(self._key(node), json.dumps(stages), namespace=_NAMESPACE)

    def read(self, nodes: list[str]) -> dict[str, list[int]]:
        found = {node: internal_kv._internal_kv_get(self._key(node), namespace=_NAMESPACE) for node in set(nodes)}
        return {node: json.loads(stages) for node, stages in found.items() if stages}

    def _key(self, node: str) -> bytes:
        return json.dumps([self._model, node]).encode()
