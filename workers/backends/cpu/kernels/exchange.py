"""Collectives through shared memory: `post`, `meet`, and then `add_up` or `line_up`.

`mailboxes` is [2, ranks, capacity], and a round's parity samples the half. See `SharedMemoryCollective`.
A `matmul` can take the place of `post`, by writing to the same mailbox.
"""

from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.vectors import LANES, Pointer, at, load, store
from lockstep.workers.backends.cpu.native.waiting import OK, current_core, increment, wait_for
from lockstep.workers.collectives.shared_memory import CORE, COUNTER_STRIDE

_SPINNING_NS = 200_000
"""Covers the usual lag between ranks. To yield to another program may lose the core for a whole time slice."""


def post(
    thread: int,
    threads: int,
    counters: Pointer,
    rank: int,
    ranks: int,
    mailboxes: Pointer,
    capacity: int,
    mail_stride: int,
    rows: Pointer,
    width: int,
    x: Pointer,
    x_stride: int,
) -> int:
    """Copy `x` to this rank's mailbox for the coming round."""
    mailbox = at(mailboxes, ((counters[rank * COUNTER_STRIDE] + 1) % 2 * ranks + rank) * capacity)
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        for index in range(0, width, LANES):
            store(mailbox, row * mail_stride + index, load(x, row * x_stride + index))
    return OK


def meet(thread: int, threads: int, counters: Pointer, rank: int, ranks: int, patience: Pointer) -> int:
    """Enter the next round, and wait until every rank has. A rank that shares its core with a peer does not spin."""
    if thread == 0:
        counters[rank * COUNTER_STRIDE + CORE] = core = current_core(patience)
        target, spinning_ns = increment(counters, rank * COUNTER_STRIDE) + 1, _SPINNING_NS
        for peer in range(ranks):
            if peer != rank and counters[peer * COUNTER_STRIDE + CORE] == core:
                spinning_ns = 0
        for peer in range(ranks):
            status = wait_for(counters, peer * COUNTER_STRIDE, target, patience, spinning_ns)
            if status != OK:
                return status
    return OK


def add_up(
    thread: int,
    threads: int,
    counters: Pointer,
    rank: int,
    ranks: int,
    mailboxes: Pointer,
    capacity: int,
    mail_stride: int,
    rows: Pointer,
    width: int,
    out: Pointer,
    out_stride: int,
) -> int:
    """Sum the mailboxes in the order of their ranks, so that every rank gets the very same bits."""
    mail = at(mailboxes, counters[rank * COUNTER_STRIDE] % 2 * ranks * capacity)
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        for index in range(0, width, LANES):
            total = load(mail, row * mail_stride + index)
            for peer in range(1, ranks):
                total = total + load(mail, peer * capacity + row * mail_stride + index)
            store(out, row * out_stride + index, total)
    return OK


def line_up(
    thread: int,
    threads: int,
    counters: Pointer,
    rank: int,
    ranks: int,
    mailboxes: Pointer,
    capacity: int,
    mail_stride: int,
    rows: Pointer,
    widths: Pointer,
    out: Pointer,
    out_stride: int,
) -> int:
    """Put the mailboxes side by side. Each overwrites what the one before it ran over."""
    mail = at(mailboxes, counters[rank * COUNTER_STRIDE] % 2 * ranks * capacity)
    first_row, end_row = share(thread, threads, rows[0])
    for row in range(first_row, end_row):
        target = at(out, row * out_stride)
        for peer in range(ranks):
            for index in range(0, widths[peer], LANES):
                store(target, index, load(mail, peer * capacity + row * mail_stride + index))
            target = at(target, widths[peer])
    return OK
