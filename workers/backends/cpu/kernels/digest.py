"""The digest of `workers.protocol.block_tables`."""

from lockstep.workers.backends.cpu.native.vectors import Pointer, at


def digest(
    thread: int,
    threads: int,
    sizes: Pointer,
    slots: Pointer,
    tables: Pointer,
    groups: int,
    most_slots: int,
    table_width: int,
    by_slot: Pointer,
    by_index: Pointer,
    result: Pointer,
) -> int:
    """`sizes` holds the number of `slots`, and how many entries of each table count. It is for a team of one."""
    total = 0
    for group in range(groups):
        for sequence in range(sizes[0]):
            place = group * most_slots + slots[sequence]
            table, product = at(tables, place * table_width), 0
            for index in range(sizes[1]):
                product += table[index] * by_index[index]
            total += product * by_slot[place]
    result[0] = total
    return 0
