"""How a CPU program exchanges activations: with kernels through shared memory, or by calling gloo."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.buffers import Activations
from lockstep.workers.backends.cpu.kernels import exchange, matmul
from lockstep.workers.backends.cpu.native.program import Argument, Program, Team
from lockstep.workers.backends.cpu.native.vectors import padded
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.collectives.shared_memory import COUNTER_STRIDE, SharedMemoryCollective
from lockstep.workers.specs.sharding import plan_shards, split_vocabulary

if TYPE_CHECKING:
    from lockstep.workers.collectives.distributed import DistributedCollective

LOGIT_ROWS_AT_ONCE = 48


def mailbox_floats(context: RankContext) -> int:
    """Return the size of the largest exchange."""
    hidden = max(context.config.max_num_batched_tokens, LOGIT_ROWS_AT_ONCE) * padded(context.spec.hidden_size)
    shards = plan_shards(context.spec, context.shard.size)
    vocabulary = [len(split_vocabulary(context.spec, shard).part) for shard in shards]
    return max(hidden, LOGIT_ROWS_AT_ONCE * padded(max(vocabulary)))


class Terms(NamedTuple):
    """`number` arrays, `apart` values from each other, that add up to some activations."""

    first: NDArray[np.float32]
    number: int = 1
    apart: int = 0
    rounds: NDArray[np.int64] = np.zeros(1, np.int64)
    """When this is odd, the terms are the next `number` arrays instead."""


class Exchange(Protocol):
    def all_reduce(self, program: Program, x: Activations) -> None: ...

    def terms(self, program: Program, x: Activations) -> Terms:
        """Return what to read for `x`, to a kernel that overwrites it. That may spare `all_reduce` its last pass."""

    def gather_columns(self, program: Program, x: Activations, widths: list[int], out: Activations) -> None: ...


class SharedMemoryExchange:
    def __init__(self, collective: SharedMemoryCollective, rank: int, team: Team) -> None:
        _, ranks, capacity = collective.mailboxes.shape
        self._group: tuple[Argument, ...] = (collective.counters, rank, ranks)
        self._mail: tuple[Argument, ...] = (*self._group, collective.mailboxes, capacity)
        self._terms = Terms(collective.mailboxes, ranks, capacity, collective.counters[rank * COUNTER_STRIDE :])
        self._own_mailbox = (collective.mailboxes[0, rank], ranks * capacity, self._terms.rounds)
        self._patience = team.patience

    def all_reduce(self, program: Program, x: Activations) -> None:
        if product := program.take_back(matmul.matmul, x.data):  # It writes to the mailbox itself, as it computes.
            program.add(matmul.matmul, *product[: -len(self._own_mailbox)], *self._own_mailbox)
        else:
            program.add(exchange.post, *self._mail, x.stride, x.count, x.width, x.data, x.stride)
        program.add(exchange.meet, *self._group, self._patience)
        program.add(exchange.add_up, *self._mail, x.stride, x.count, x.width, x.data, x.stride)

    def terms(self, program: Program, x: Activations) -> Terms:
        return self._terms if program.take_back(exchange.add_up, x.data) else Terms(x.data)

    def gather_columns(self, program: Program, x: Activations, widths: list[int], out: Activations) -> None:
        stride = padded(max(widths))
        program.add(exchange.post, *self._mail, stride, x.count, x.width, x.data, x.stride)
        program.add(exchange.meet, *self._group, self._patience)
        program.add(exchange.line_up, *self._mail, stride, x.count, np.array(widths), out.data, out.stride)


class GlooExchange:
    def __init__(self, collective: "DistributedCollective") -> None:
        import torch  # Ranks on one host start seconds sooner without it.

        torch.set_num_threads(1)
        self._collective = collective
        self._tensor = torch.from_numpy

    def all_reduce(self, program: Program, x: Activations) -> None:
        x = replace(x)  # Holding the model's own object would keep its memory from being reused.

        def call() -> None:
            x.in_use()[:] = self._collective.all_reduce(self._tensor(x.in_use())).numpy()

        program.add_python(call)

    def terms(self, program: Program, x: Activations) -> Terms:
        return Terms(x.data)

    def gather_columns(self, program: Program, x: Activations, widths: list[int], out: Activations) -> None:
        def call() -> None:
            out.in_use()[:] = self._collective.gather_columns(self._tensor(x.in_use()), widths).numpy()

        program.add_python(call)
