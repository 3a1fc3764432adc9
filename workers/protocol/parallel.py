"""How a group's ranks divide the model, and what follows from that for a step."""

from lockstep.workers.protocol.wire import message


@message
class RankCoordinates:
    """One rank's part of the model."""

    tensor_rank: int = 0
    tensor_size: int = 1
    """The ranks that share each of its layers, and all-reduce together."""


@message
class ParallelLayout:
    """Every rank holds a tensor shard of every layer."""

    tensor_size: int = 1

    @property
    def size(self) -> int:
        return self.tensor_size

    def coordinates(self, rank: int) -> RankCoordinates:
        return RankCoordinates(rank, self.tensor_size)

    @property
    def sampling_ranks(self) -> range:
        """The ranks that sample. They must agree on every token, and the first also reports logprobs."""
        return range(self.size)

    @property
    def max_steps_in_flight(self) -> int:
        """The ranks have their next step queued while the controller deals with the last one."""
        return 2
