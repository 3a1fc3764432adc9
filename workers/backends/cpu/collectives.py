"""How a CPU program exchanges activations: with kernels through shared memory, or by calling gloo."""

from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from workers.backends.cpu.buffers import Activations
from workers.backends.cpu.kernels import exchange
from workers.backends.cpu.native.program import Argument, Program, Team
from workers.backends.cpu.native.vectors import padded
from workers.backends.interface import RankContext
from workers.collectives.shared_memory import SharedMemoryCollective

if TYPE_CHECKING:
    from workers.collectives.distributed import DistributedCollective

LOGIT_ROWS_AT_ONCE = 48


def mailbox_floats(context: RankContext) -> int:
    """Return the size of the largest exchange."""
    hidden = context.config.max_num_batched_tokens * padded(context.spec.hidden_size)
    return max(hidden, LOGIT_ROWS_AT_ONCE * padded(max(len(shard.vocab) for shard in context.shards)))


class Exchange(Protocol):
    def all_reduce(self, program: Program, x: Activations) -> None: ...

    def gather_columns(self, program: Program, x: Activations, widths: list[int], out: Activations) -> None: ...


class SharedMemoryExchange:
    def __init__(self, collective: SharedMemoryCollective, rank: int, team: Team) -> None:
        _, ranks, capacity = collective.mailboxes.shape
        self._group: tuple[Argument, ...] = (collective.counters, rank, ranks)
        self._mail: tuple[Argument, ...] = (*self._group, collective.mailboxes, capacity)
        self._patience = team.patience

    def all_reduce(self, program: Program, x: Activations) -> None:
        self._post(program, x, x.stride)
        program.add(exchange.add_up, *self._mail, x.stride, x.count, x.width, x.data, x.stride)

    def gather_columns(self, program: Program, x: Activations, widths: list[int], out: Activations) -> None:
        stride = padded(max(widths))
        self._post(program, x, stride)
        program.add(exchange.line_up, *self._mail, stride, x.count, np.array(widths), out.data, out.stride)

    def _post(self, program: Program, x: Activations, mail_stride: int) -> None:
        program.add(exchange.post, *self._mail, mail_stride, x.count, x.width, x.data, x.stride)
        program.add(exchange.meet, *self._group, self._patience)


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

    def gather_columns(self, program: Program, x: Activations, widths: list[int], out: Activations) -> None:
        def call() -> None:
            out.in_use()[:] = self._collective.gather_columns(self._tensor(x.in_use()), widths).numpy()

        program.add_python(call)
