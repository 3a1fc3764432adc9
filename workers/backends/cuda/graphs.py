"""A pass as CUDA graphs: one, or several with calls between them that a graph cannot hold."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[], Tensor]


class CapturedPass:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pieces: list[Callable[[], None]] = []
        self._staged: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}

    def capture(self, forward: Forward) -> None:
        self._begin()
        try:
            self._result = forward()
        except BaseException:
            with suppress(RuntimeError):
                self._graphs[-1].capture_end()
            raise
        self._graphs[-1].capture_end()

    def cut(self, call: Callable[..., None], out: Tensor, *arguments: Any) -> Tensor:
        """End the graph here, and have each replay make `call`, which fills `out`, before the next graph."""
        staged = [self._stage(place, each) for place, each in enumerate((out, *arguments))]
        self._graphs[-1].capture_end()
        self._pieces.append(partial(call, *staged))
        self._begin()
        result: Tensor = staged[0].clone()
        return result

    def replay(self) -> Tensor:
        for piece in self._pieces:
            piece()
        return self._result

    def drop(self) -> None:
        """Not left to the collector: NCCL's abort waits for every graph, and a traceback could keep one."""
        self._pieces, self._staged = [], {}
        while self._graphs:
            self._graphs.pop().reset()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        self._pieces.append(graph.replay)
        # Not `torch.cuda.graph`, which waits for the device unwatched. NCCL's threads go on using CUDA.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _stage(self, place: int, x: Any) -> Any:
        """Copy rows to memory that all layers share. Keeping each layer's own would take gigabytes."""
        if not isinstance(x, Tensor):
            return x
        if (key := (place, x.shape, x.dtype)) not in self._staged:
            self._staged[key] = torch.empty_like(x)
        return self._staged[key].copy_(x)
