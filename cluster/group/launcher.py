"""The narrow interface between a group and whatever starts its processes."""

from typing import Protocol

from lockstep.workers.protocol.messages import Hello, Invitation


class Process(Protocol):
    async def wait(self) -> str:
        """Return, with a reason, once the process has ended or has failed to start."""

    async def kill(self, hello: Hello | None) -> None:
        """End it even if it is frozen, and return when it is gone or its node cannot be reached."""


class Launcher(Protocol):
    """A seat is the room for one rank: a GPU, or some cores. Seats are numbered from 0."""

    host: str
    """The address at which processes can reach the controller."""

    def launch(self, seat: int, invitation: Invitation) -> Process:
        """Start a rank's process as soon as `seat` has room."""

    def launch_spare(self, node_id: str, invitation: Invitation) -> Process:
        """Start a process that takes up no seat."""

    def note_ranks(self, node_ids: list[str]) -> None:
        """Hear on which node each rank of a new epoch is."""

    def retire(self, seat: int) -> None:
        """Keep the seat's device from being used, and look for another."""

    def settle_for(self, seats: int) -> bool:
        """If the group still waits for room for all of its seats at once, ask for so many first, and return True.

        Launches made before then will never start.
        """

    def describe_room(self) -> str:
        """Say what the group needs and what there is, for when that is too little."""

    def close(self) -> None: ...
