"""Makes each grammar's next mask, on threads: llguidance lets go of the GIL, so no step waits for a compiler."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from cluster.engine.request import RequestError
from cluster.engine.sequence import Sequence
from cluster.ingress.text.loading import load_tokenizer
from workers.loading.hub import ModelSource, fetch_description
from workers.models.families import read_spec

_COMPILERS = 2
_MOST_THREADS = 8
_GRAMMARS_KEPT = 32


@dataclass
class _Position:
    matcher: LLMatcher
    consumed: int
    """How many of the sequence's tokens lie behind it."""


class MaskMaker:
    """A matcher is only a cache of the tokens, so a sequence that comes from another controller just replays them."""

    def __init__(
        self,
        model: ModelSource,
        tokenizer: ModelSource | None,
        on_made: Callable[[Sequence, bytes | RequestError], None],
    ) -> None:
        self._model, self._tokenizer, self._on_made = model, tokenizer, on_made
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammar-compiler")
        self._threads = ThreadPoolExecutor(min(_MOST_THREADS, 2 + (os.cpu_count() or 1)), "grammar")
        self._positions: WeakKeyDictionary[Sequence, _Position] = WeakKeyDictionary()
        self._busy: set[Sequence] = set()
        self._loading = threading.Lock()
        self._compile = lru_cache(_GRAMMARS_KEPT)(self._compile_anew)

    def prepare(self) -> None:
        """Indexing a vocabulary keeps the GIL for up to seconds, so it is best done while the ranks start."""
        if self._tokenizer is not None:
            self._compilers.submit(self._load)

    def ask(self, sequence: Sequence) -> None:
        """Call `on_made` later, on this loop. The sequence gains no token until it has its mask."""
        if sequence in self._busy:
            return  # It was preempted, and has started again.
        self._busy.add(sequence)
        threads = self._threads if sequence in self._positions else self._compilers
        threads.submit(self._work, sequence, asyncio.get_running_loop())

    def close(self) -> None:
        for threads in (self._compilers, self._threads):
            threads.shutdown(wait=False, cancel_futures=True)

    def _work(self, sequence: Sequence, loop: asyncio.AbstractEventLoop) -> None:
        try:
            outcome = self._make(sequence)
        except BaseException as error:  # A panic in Rust is no `Exception`, and the sequence must not wait for ever.
            outcome = RequestError("failed", f"the grammar could not be followed: {error}")
        loop.call_soon_threadsafe(self._finish, sequence, outcome)

    def _finish(self, sequence: Sequence, outcome: bytes | RequestError) -> None:
        self._busy.remove(sequence)
        self._on_made(sequence, outcome)

    def _make(self, sequence: Sequence) -> bytes | RequestError:
        grammar = sequence.request.grammar
        assert grammar is not None
        if (position := self._positions.get(sequence)) is None:
            position = _Position(self._compile(grammar.source).deep_copy(), sequence.request.prompt_len)
            self._positions[sequence] = position
        matcher = position.matcher
        for token in sequence.tokens[position.consumed :]:  # One by one, as this call keeps the GIL.
            matcher.consume_token(token)
        position.consumed = len(sequence.tokens)
        mask = bytearray(matcher.compute_bitmask()[: -(-self._vocabulary.vocab_size // 32) * 4])
        if matcher.is_error():
            return _dead_end(matcher.get_error().partition("\n")[0][:200])
        for token in (*self._vocabulary.eos_tokens, *grammar.end_tokens):
            mask[token >> 3] &= ~(1 << (token & 7))
        for token in grammar.end_tokens if matcher.is_accepting() else ():
            mask[token >> 3] |= 1 << (token & 7)
        if not np.frombuffer(mask, np.uint32).any():
            return _dead_end("no token of this model can come next")
        return bytes(mask)

    def _compile_anew(self, source: str) -> LLMatcher:
        return LLMatcher(self._load(), source, log_level=0)

    def _load(self) -> LLTokenizer:
        with self._loading:
            return self._vocabulary

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        vocab_size = read_spec(fetch_description(self._model)).vocab_size
        return load_tokenizer(fetch_description(self._tokenizer or self._model)).for_grammars(vocab_size)


def _dead_end(reason: str) -> RequestError:
    return RequestError("bad_grammar", f"the grammar cannot go on from the text so far ({reason}): simplify it")
