"""Where the ingresses keep their totals, so that each can report those of all, and none ends with its process."""

from typing import Protocol


class CountStore(Protocol):
    """Only one ingress writes each entry. Calls may block."""

    def write(self, group_id: str, ingress_id: str, totals: bytes) -> None: ...

    def read(self, group_id: str) -> list[bytes]:
        """Return every ingress's entry for the group."""


class LocalCountStore:
    """A `CountStore` for the ingresses of one process."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, bytes]] = {}

    def write(self, group_id: str, ingress_id: str, totals: bytes) -> None:
        self._groups.setdefault(group_id, {})[ingress_id] = totals

    def read(self, group_id: str) -> list[bytes]:
        return list(self._groups.get(group_id, {}).values())
