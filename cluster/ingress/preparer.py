"""Keeps the reading of requests off the event loop. The protocols of one ingress share one of these."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cluster.ingress.config import IngressConfig
from cluster.ingress.intake import Intake

_LARGE_BYTES = 256 * 1024

T = TypeVar("T")


class Preparer:
    def __init__(self, config: IngressConfig) -> None:
        """Load the tokenizer, which blocks for seconds the first time that it is seen."""
        self.intake = Intake(config)
        # Large requests take turns, which bounds their memory and leaves the other threads to small ones.
        self._large_lane = ThreadPoolExecutor(1, thread_name_prefix="large-requests")

    async def run(self, size_bytes: int, work: Callable[[], T]) -> T:
        """Do `work` for a request of this size on a thread."""
        lane = self._large_lane if size_bytes > _LARGE_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(lane, work)
