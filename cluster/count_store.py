"""A `CountStore` in Ray's key-value store, which lasts as long as the cluster does."""

from ray.experimental import internal_kv

_NAMESPACE = b"lockstep-counts"


class RayCountStore:
    def __init__(self, application: str) -> None:
        self._application = application

    def write(self, group_id: str, ingress_id: str, totals: bytes) -> None:
        internal_kv._internal_kv_put(self._prefix(group_id) + ingress_id.encode(), totals, namespace=_NAMESPACE)

    def read(self, group_id: str) -> list[bytes]:
        keys = internal_kv._internal_kv_list(self._prefix(group_id), namespace=_NAMESPACE)
        return [totals for key in keys if (totals := internal_kv._internal_kv_get(key, namespace=_NAMESPACE))]

    def delete(self, group_id: str) -> None:
        """Call this once the group's controller has ended, as its series end with it."""
        internal_kv._internal_kv_del(self._prefix(group_id), del_by_prefix=True, namespace=_NAMESPACE)

    def _prefix(self, group_id: str) -> bytes:
        return f"{self._application}/{group_id}/".encode()
