"""Running the model on a batch: by replaying a graph if the batch is short, and launch by launch if not."""

from collections import deque
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lockstep.workers.backends.cuda.device import Device
from lockstep.workers.backends.cuda.graphs import Forward
from lockstep.workers.backends.cuda.ops import CudaOps
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.step import LONGEST_DECODE, StepLayout
from lockstep.workers.backends.cuda.step_writer import StepWriter
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.batch import Batch
from lockstep.workers.protocol.config import WorkerConfig

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 513, 32))
_MIXED_GRAPH_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
_STEPS_BEFORE_CAPTURING, _STEPS_A_CAPTURE = 16, 2
"""After a recovery. They are counted in steps, as every rank must make a capture's all-reduces at the same point."""


def graph_sizes(config: WorkerConfig) -> list[int]:
    """Return the numbers of rows to capture, ascending. Past the last, launches cost little beside the work."""
    if config.enforce_eager:
        return []
    most = min(config.max_num_seqs * (1 + config.max_draft_tokens), config.max_num_batched_tokens, _GRAPH_SIZES[-1])
    return [*(size for size in _GRAPH_SIZES if size < most), most]


def mixed_graph_sizes(config: WorkerConfig) -> list[int]:
    """As `graph_sizes`, for steps with a prefill. Attention reads its tiles from the device, so one graph holds all."""
    most = min(config.max_num_batched_tokens, _MIXED_GRAPH_SIZES[-1])
    if config.enforce_eager or most <= LONGEST_DECODE:
        return []
    return [*(size for size in _MIXED_GRAPH_SIZES if size < most), most]


class _Graph(NamedTuple):
    layout: StepLayout
    mixed: bool
    """Equal layouts are captured twice. They may differ on another rank, and all must make the same all-reduces."""


class ForwardPasses:
    def __init__(
        self,
        config: WorkerConfig,
        device: Device,
        uploader: Uploader,
        slots: DeviceSlots,
        ops: CudaOps,
        model: Forward,
    ) -> None:
        self._device, self._slots, self._ops, self._model = device, slots, ops, model
        self._writer = StepWriter(config.max_num_batched_tokens, uploader, ops)
        self._decodes = [StepLayout.of_decodes(size, ops.needs) for size in graph_sizes(config)]
        self._mixed = [StepLayout.of_mixed(size, config.max_num_seqs, ops.needs) for size in mixed_graph_sizes(config)]
        self._replays: dict[_Graph, Forward] = {}
        self._uncaptured: deque[_Graph] = deque()
        self._steps_to_capture = 0

    def capture(self, *, between_steps: bool = False) -> None:
        """Capture with the present cache and peers. The largest goes first, so the rest reuse its memory."""
        graphs = [_Graph(layout, mixed) for mixed in (False, True) for layout in self._layouts(mixed)]
        graphs.sort(key=lambda graph: -graph.layout.tokens)
        if between_steps:
            self._uncaptured, self._steps_to_capture = deque(graphs), _STEPS_BEFORE_CAPTURING
        else:
            self._capture(graphs)

    def drop_graphs(self) -> None:
        self._replays, self._uncaptured = {}, deque()
        self._device.drop_captures()

    def run(self, batch: Batch) -> Tensor:
        """Queue the pass. Returns its hidden rows, then any of padding; they last until the next pass."""
        self._steps_to_capture -= 1
        # No graph has a place for their features, or for the tokens that see ahead.
        has_images = batch.images is not None and any(chunk.images for chunk in batch.images.chunks.values())
        if self._uncaptured and self._steps_to_capture < 0 and not has_images:
            self._steps_to_capture = _STEPS_A_CAPTURE - 1
            self._capture([self._uncaptured.popleft()])
        mixed = bool(batch.counts.max() > LONGEST_DECODE)
        fitting = next((layout for layout in self._layouts(mixed) if layout.tokens >= len(batch.positions)), None)
        replay = self._replays.get(_Graph(fitting, mixed)) if fitting and not has_images else None
        self._slots.guard(self._writer.write(batch, fitting if replay else None))
        return replay() if replay else self._model()

    def _layouts(self, mixed: bool) -> list[StepLayout]:
        return self._mixed if mixed else self._decodes

    def _capture(self, graphs: list[_Graph]) -> None:
        self._writer.write_padding()
        replays = self._device.capture([partial(self._launch, graph.layout) for graph in graphs])
        self._replays.update(zip(graphs, replays, strict=True))

    def _launch(self, layout: StepLayout) -> Tensor:
        self._writer.view(layout)
        return self._model()
