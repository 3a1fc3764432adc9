"""A pipeline stage's forward pass, between the rows that it receives and those that it sends on."""

from lockstep.workers.backends.interface import Backend
from lockstep.workers.batch import Batch
from lockstep.workers.rank.peers import Peers


class StageEdges:
    """On a GPU all three are only queued, in this order. The transfers stay outside the graphs, which have padding."""

    def __init__(self, backend: Backend, peers: Peers) -> None:
        self._backend, self._peers = backend, peers

    def forward(self, batch: Batch) -> None:
        backend, tokens = self._backend, sum(batch.counts.tolist())
        if (link := self._peers.previous_stage) is not None:
            with backend.running():
                link.receive(backend.model.given.values[:tokens])
        backend.forward(batch)
        if (link := self._peers.next_stage) is not None:
            columns = backend.model.stream_columns
            with backend.running():
                link.send(backend.hidden()[:tokens, columns.start : columns.stop])
