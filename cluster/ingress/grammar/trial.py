"""A program that tries grammars, one after another, for the process at the other end of its standard input.

A grammar can make the compiler run for minutes, fill the memory or overflow the stack. Each of those ends this
process, and nothing else. The first message describes the vocabulary.
"""

import contextlib
import json
import re
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_CPU_S = 2
MAX_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**21
"""Less than the threads have that will compile the grammar again."""
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start\s*:)", re.MULTILINE)
"""llguidance's own test misses `?start:`."""


class _Vocabulary:
    """The model's added tokens where they belong, and a token for each byte. It is far quicker to build."""

    bos_token_id = None

    def __init__(self, size: int, added: dict[str, int]) -> None:
        self.special_token_ids = sorted(added.values())
        self.eos_token_id = max(size, len(added) + 256)
        self.tokens = [b""] * self.eos_token_id + [b"\xff<end>"]
        for text, token in added.items():
            self.tokens[token] = b"\xff" + text.encode()
        self._of_byte = [token for token, text in enumerate(self.tokens) if not text][:256]
        for byte, token in enumerate(self._of_byte):
            self.tokens[token] = bytes([byte])

    def __call__(self, text: bytes) -> list[int]:
        return [self._of_byte[byte] for byte in text]


def _judge(grammars: list[dict[str, Any]], tokenizer: llguidance.LLTokenizer) -> dict[str, Any]:
    """Return the `source` for an engine, or an `error` and the index of the `part` that has it."""
    for part, grammar in enumerate(grammars):
        if (text := grammar.pop("lark_or_gbnf", None)) is not None:
            try:
                grammar["lark_grammar"] = text if _LARK.search(text) else gbnf_to_lark(text)
            except Exception as error:  # The converter raises nothing narrower.
                return {"error": f"It has no Lark `start:` rule, and as GBNF: {error}", "part": part}
    # A part that no text matches would pass unseen in the whole, behind whatever may come before it.
    for part in [*range(1, len(grammars)), 0]:
        if problem := _problem([grammars[part]] if part else grammars, tokenizer):
            return {"error": problem, "part": part}
    return {"source": _source(grammars)}


def _problem(grammars: list[dict[str, Any]], tokenizer: llguidance.LLTokenizer) -> str:
    """Take the first step that an engine would: make a mask, and go on if it leaves no choice."""
    matcher = llguidance.LLMatcher(tokenizer, _source(grammars), log_level=0, limits=_LIMITS)
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    if allowed.bit_count() == 1 and not matcher.is_stopped():
        matcher.consume_token(allowed.bit_length() - 1)
    return matcher.get_error().replace("NoExtensionBias", "No text can match it").replace("<non-verbose/>", "")


def _source(grammars: list[dict[str, Any]]) -> str:
    return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))


def _serve(connection: Connection) -> None:
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(**json.loads(connection.recv_bytes()))))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # The limit is lower already, or the system has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        while True:
            grammars = json.loads(connection.recv_bytes())
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            connection.send_bytes(json.dumps(small_stack.submit(_judge, grammars, tokenizer).result()).encode())


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(0))
