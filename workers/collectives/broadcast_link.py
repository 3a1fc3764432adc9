"""The link between two stages whose rows are torch tensors: a group of the two ranks, over NCCL or gloo.

It broadcasts, where it might send and receive. A broadcast is queued on the stream of the step's kernels, as an
all-reduce is, so it needs no wait on the host and is aborted in the same way.
"""

from torch import Tensor

from lockstep.workers.collectives.distributed import DistributedCollective


class BroadcastLink:
    def __init__(self, pair: DistributedCollective) -> None:
        """The sender is the pair's rank 0."""
        self._pair = pair

    def send(self, rows: Tensor) -> None:
        self._pair.broadcast(rows.contiguous())

    def receive(self, rows: Tensor) -> None:
        assert rows.is_contiguous()
        self._pair.broadcast(rows)

    def close(self) -> None:
        self._pair.close()
