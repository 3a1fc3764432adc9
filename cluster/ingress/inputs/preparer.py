"""Keeps the reading of requests off the event loop. The protocols of one ingress share one of these."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.grammar.checker import NewGrammarError, without_waiting
from lockstep.cluster.ingress.inputs.processor import InputProcessor

_MEDIUM_BYTES = 16 * 1024
_LARGE_BYTES = 256 * 1024

T = TypeVar("T")


class Preparer:
    def __init__(self, config: IngressConfig) -> None:
        """Load the tokenizer, which blocks for seconds the first time that it is seen."""
        self.intake = InputProcessor(config)
        # Large requests take turns, which bounds their memory and leaves the other threads to small ones.
        self._large_lane = ThreadPoolExecutor(1, thread_name_prefix="large-requests")
        # Tokenizing takes hundreds of times a text's memory, which is too much for every thread to do at once.
        self._medium_lane = ThreadPoolExecutor(2, thread_name_prefix="medium-requests")
        # These mostly wait for a child process, which a request without a new grammar must not queue behind.
        self._grammar_lane = ThreadPoolExecutor(32, thread_name_prefix="new-grammars")

    async def run(self, size_bytes: int, work: Callable[[], T]) -> T:
        """Do `work` for a request of this size on a thread. It may be started twice, so it must keep no state."""
        run_on = asyncio.get_running_loop().run_in_executor
        if size_bytes > _LARGE_BYTES:
            return await run_on(self._large_lane, work)
        try:
            return await run_on(self._medium_lane if size_bytes > _MEDIUM_BYTES else None, without_waiting, work)
        except NewGrammarError:
            return await run_on(self._grammar_lane, work)
