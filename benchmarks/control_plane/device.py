"""A back end that keeps real slots and block tables, and in place of a forward pass lets time go by."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lockstep.workers.backends.host_slots import HostSlots
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.batch import SAMPLE, Batch, LogitRows, Masks, Samples
from lockstep.workers.collectives.interface import Collective
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import KernelFailure, Placement
from lockstep.workers.rank.runner import Runner

STEP_VARIABLE = "SIMULATED_STEP_S"
RUNNER = f"{__name__}:SimulatedRunner"

_ORDINARY_TOKENS = range(1000, 30_000)


def save_config(folder: Path, positions: int, layers: int = 1) -> Path:
    """Describe a model that any rank count up to eight divides. Its weights are never made."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_hidden_layers": layers}
    config = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": positions, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@dataclass(frozen=True)
class _DueSamples:
    samples: Samples
    due_at: float

    def done(self) -> bool:
        return time.monotonic() >= self.due_at

    def wait(self) -> Samples:
        if not self.done():
            time.sleep(max(0, self.due_at - time.monotonic()))
        return self.samples


class SimulatedDevice(HostSlots):
    """Like a GPU, it runs queued steps one after another, and the host is free meanwhile.

    What it hands to the next pipeline stage is the time at which its step will end, before which that cannot begin.
    """

    device = "simulated"
    weight_bytes = 0
    model: Any

    def __init__(self, context: RankContext, weights: object = None) -> None:
        super().__init__(context)
        self._context = context
        self._step_s = float(os.environ.get(STEP_VARIABLE, 0))
        self._free_at = 0.0
        self._times = np.zeros((context.config.max_num_batched_tokens, 1))
        self.model = SimpleNamespace(given=SimpleNamespace(values=self.hidden()), stream_columns=range(2))

    @classmethod
    def warm(cls, context: RankContext) -> None:
        """There is nothing to compile."""

    def describe_paths(self) -> list[str]:
        return []

    def kv_blocks_room(self) -> int:
        return self._context.config.max_num_seqs * self._context.table_width + 1

    def join(self, collective: Collective | None, num_blocks: int, *, is_awaited: bool = False) -> None:
        self._free_at = 0.0

    def leave(self) -> None:
        """It holds nothing of the collective."""

    def close(self) -> None:
        """It holds no threads or device memory."""

    def forward(self, batch: Batch) -> None:
        self._context.watch.advance()
        self._free_at = max(self._free_at, self._times[0, 0], time.monotonic()) + self._step_s
        self._times[0, 0] = self._free_at

    def write_adapter(self, slot: int, pairs: object) -> None:
        """It holds no weights."""

    def pool(self, counts: object) -> _DueSamples:
        raise NotImplementedError("its model generates")

    def hidden(self) -> Any:
        return self._times.view(np.float32)

    def sample(self, rows: LogitRows, masks: Masks | None = None) -> _DueSamples:
        samples = np.zeros(len(rows), SAMPLE)
        samples["token"] = _ORDINARY_TOKENS.start + rows["key"][:, 0] % len(_ORDINARY_TOKENS)
        return _DueSamples(samples, self._free_at)


class SimulatedRunner(Runner):
    @classmethod
    def check_kernels(cls, config: WorkerConfig, placement: Placement) -> list[KernelFailure]:
        return []

    def _load_backend(self, report: object) -> SimulatedDevice:
        return SimulatedDevice(self.context)
