"""Has each new grammar tried in a child process, so that a bad one costs only its own request."""

import functools
import json
import multiprocessing
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.grammar import trial
from lockstep.cluster.ingress.grammar.parts import MAX_GRAMMAR_CHARS, Part, too_large

_PROCESSES = 2
_WAIT_S = 10
_SILENCE_S = 60
"""A child ends itself long before this, unless it is frozen."""
_REMEMBERED = 64

_may_wait = ContextVar("may_wait", default=True)
_tenant = ContextVar("tenant", default="")
T = TypeVar("T")


class NewGrammarError(Exception):
    """The work has met a grammar that must be tried, which can take seconds."""


def without_waiting(work: Callable[[], T]) -> T:
    """Do `work` on a thread that others need, or raise `NewGrammarError` so that it can be done on another."""
    token = _may_wait.set(False)
    try:
        return work()
    finally:
        _may_wait.reset(token)


def for_tenant(tenant: str, work: Callable[[], T]) -> T:
    """Do `work` with this tenant's verdicts alone: a quick answer would show that another had sent the same grammar."""
    token = _tenant.set(tenant)
    try:
        return work()
    finally:
        _tenant.reset(token)


class GrammarChecker:
    """Threads may share it. It starts no process before the first grammar."""

    def __init__(self, vocab_size: int, added_tokens: Mapping[str, int]) -> None:
        self._vocabulary = json.dumps({"size": vocab_size, "added": added_tokens}).encode()
        self._idle: queue.LifoQueue[_Child | None] = queue.LifoQueue()
        for _ in range(_PROCESSES):
            self._idle.put(None)
        self._verdict = functools.lru_cache(_REMEMBERED)(lambda tenant, question: self._ask(question))

    def check(self, parts: list[Part]) -> str:
        """Return the grammar's source for an engine, or raise an `ApiError` that says what is wrong with it."""
        verdict = self._verdict(_tenant.get(), _encode(parts))
        if "source" in verdict:
            return str(verdict["source"])
        part, reason = parts[verdict["part"]], " ".join(verdict["error"][:2000].split())[:400].rstrip(".")
        raise ApiError(f"No grammar can be made of {part.subject}: {reason}.", param=part.field)

    def _ask(self, question: bytes) -> dict[str, Any]:
        if not _may_wait.get():
            raise NewGrammarError
        try:
            child = self._idle.get(timeout=_WAIT_S)
        except queue.Empty:
            raise ApiError("Too many grammars are being compiled. Try again.", status=429, code="overloaded") from None
        try:
            if child is None or not child.is_alive:
                child = _Child(self._vocabulary)
            return child.ask(question)
        finally:
            self._idle.put(child)


class _Child:
    def __init__(self, vocabulary: bytes) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # -P keeps the program's neighbours off the import path, where they could shadow a library.
            command = [sys.executable, "-P", trial.__file__]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self._end = weakref.finalize(self, _end, self._process, self._connection)
        self._connection.send_bytes(vocabulary)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: bytes) -> dict[str, Any]:
        try:
            self._connection.send_bytes(question)
            if self._connection.poll(_SILENCE_S):
                return dict(json.loads(self._connection.recv_bytes()))
        except (EOFError, ConnectionError):
            pass
        self._end()
        reason = {
            -signal.SIGPROF: f"Compiling it takes over {trial.MAX_CPU_S} s, the limit",
            -signal.SIGABRT: f"Compiling it takes over {trial.MAX_MEMORY_BYTES >> 20} MiB, the limit",
            -signal.SIGSEGV: "Its definitions are nested too deeply",
            -signal.SIGBUS: "Its definitions are nested too deeply",
        }.get(self._process.returncode)
        if reason is None:
            raise ApiError("The grammar's check was interrupted. Try again.", status=503, code="unavailable")
        return {"error": f"{reason}. Simplify it", "part": 0}


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def _encode(parts: list[Part]) -> bytes:
    """Unlike `dumps`, this lets other threads run, and stops at the limit."""
    pieces, size = [], 0
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode([part.definition for part in parts]):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_GRAMMAR_CHARS:
            raise too_large(parts[0].field)
    return "".join(pieces).encode()
