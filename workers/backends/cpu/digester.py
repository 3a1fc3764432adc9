"""Digests a rank's block tables in native code, which keeps a long context's cost beside that of a short one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.backends.cpu.kernels.digest import digest
from lockstep.workers.backends.cpu.native.program import Program, Team
from lockstep.workers.protocol.block_tables import DIGEST_MASK, BlockTables
from lockstep.workers.watch import Watch


class Digester:
    def __init__(self, tables: BlockTables) -> None:
        sizes, slots, result = np.zeros(2, np.int64), np.zeros(tables.array.shape[1], np.int32), np.zeros(1, np.int64)
        self._views: list[Any] = [sizes.data, slots.data.cast("B"), result.data]
        self._program = Program(Team(1, Watch(), 0))
        multipliers = (tables.by_slot.view(np.int64), tables.by_index.view(np.int64))
        self._program.add(digest, sizes, slots, tables.array, *tables.array.shape, *multipliers, result)
        self._table_width = len(tables.by_index)

    def digest(self, slots: NDArray[np.int32], width: int) -> int:
        sizes, slot_bytes, result = self._views
        sizes[0], sizes[1] = len(slots), min(width, self._table_width)
        slot_bytes[: 4 * len(slots)] = slots.tobytes()
        self._program.run()
        return int(result[0]) & DIGEST_MASK
