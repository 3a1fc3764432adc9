"""A back end's operations one at a time, on NumPy arrays, which is how `workers.kernel_check` runs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep.workers.batch import Batch, LogitRows, Masks, Samples
from lockstep.workers.ops.interface import Ops
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.weights import Array


class Harness(Protocol):
    @property
    def ops(self) -> Ops: ...

    @property
    def tokens(self) -> NDArray[np.int32]:
        """[slots, positions], as the device has them."""

    def running(self) -> AbstractContextManager[None]:
        """All other calls but `close` are made within this."""

    def admit(self, admission: Admission) -> None: ...

    def edit_tables(self, edits: NDArray[np.int32]) -> None: ...

    def begin_step(self, batch: Batch) -> None:
        """Set the batch that `embed` and `attend` read."""

    def run(self, operation: Callable[..., Any], *inputs: Array) -> list[Array]:
        """Call `operation` on the back end's own form of each input, and return each of its results in float32."""

    def sample(self, logits: Array, rows: LogitRows, masks: Masks | None) -> Samples: ...

    def close(self) -> None: ...
