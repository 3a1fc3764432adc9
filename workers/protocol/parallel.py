"""How a group's ranks divide the model, and what follows from that for a step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelLayout:
    """A stage is a run of layers, and each of its ranks holds a tensor shard of them. Ranks count stage by stage."""

    tensor_size: int = 1
    stages: int = 1

    @property
    def size(self) -> int:
        return self.tensor_size * self.stages

    def coordinates(self, rank: int) -> tuple[int, int]:
        """Return a rank's stage, and its place within that."""
        return divmod(rank, self.tensor_size)

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.tensor_size, (stage + 1) * self.tensor_size)

    @property
    def sampling_ranks(self) -> range:
        """The ranks that sample. They must agree on every token, and the first also reports logprobs."""
        return self.ranks_of(self.stages - 1)

    @property
    def max_steps_in_flight(self) -> int:
        """One for each stage, and one that is queued while the controller deals with the oldest."""
        return self.stages + 1
