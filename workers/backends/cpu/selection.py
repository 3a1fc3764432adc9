"""After the last layer's token mixer each row is by itself, so only the rows that need logits go on."""

import numpy as np

from lockstep.workers.backends.cpu.buffers import ActivationPool, Activations
from lockstep.workers.backends.cpu.collectives import LOGIT_ROWS_AT_ONCE
from lockstep.workers.backends.cpu.kernels import rowwise
from lockstep.workers.backends.cpu.native.program import Program
from lockstep.workers.batch import LOGIT_ROW


class RowSelection:
    """The program that finishes the chosen rows. It runs again for each further `LOGIT_ROWS_AT_ONCE`."""

    def __init__(self, program: Program, pool: ActivationPool) -> None:
        self.program, self._pool = program, pool
        self.count, self.rows = np.zeros(1, np.int64), np.zeros(LOGIT_ROWS_AT_ONCE, LOGIT_ROW)
        self._selected: dict[Activations, Activations] = {}
        """Holding the keys keeps this program from reusing their memory, which its next run reads again."""

    def select(self, x: Activations) -> Activations:
        """Return the chosen rows of what the earlier program made."""
        if x not in self._selected:
            self._selected[x] = out = self._pool.take(LOGIT_ROWS_AT_ONCE, x.width, self.count)
            self.program.add(rowwise.select_rows, self.count, self.rows, x.width, x.stride, x.data, out.data)
        return self._selected[x]
