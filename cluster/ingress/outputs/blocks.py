"""Cuts one choice into blocks of reasoning, text and tool calls, which the Responses and Messages APIs both send."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import orjson

from lockstep.cluster.ingress.job import Delta, Finish, Job, Usage
from lockstep.cluster.ingress.outputs.formatter import ResponseFormatter, Shape

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockFormatter(ResponseFormatter):
    """One block is open at a time. A reply has at least one, since clients read the first unasked."""

    def __init__(self, job: Job, *, is_streamed: bool, shows_reasoning: bool = True) -> None:
        super().__init__(job, is_streamed=is_streamed)
        self._shows_reasoning = shows_reasoning
        self._has_begun = False
        self.blocks: list[Block] = []
        self.finish_reason: Finish | None = None
        self.stop_reason: str | int | None = None

    def body(self, deltas: list[Delta], usage: Usage) -> bytes:
        (delta,) = deltas
        self._take(delta)
        return orjson.dumps(self.whole(usage))

    def events(self, deltas: list[Delta], count_usage: Callable[[], Usage]) -> bytes:
        beginning = b"" if self._has_begun else self.beginning(count_usage())
        self._has_begun = True
        return beginning + b"".join(map(self._take, deltas))

    def ending(self, usage: Usage) -> bytes:
        return self.closed(self.blocks[-1]) + self.finished(usage)

    @abstractmethod
    def whole(self, usage: Usage) -> Shape:
        """Return the reply that `blocks` make."""

    @abstractmethod
    def beginning(self, usage: Usage) -> bytes:
        """Return the events before the first block."""

    @abstractmethod
    def opened(self, block: Block) -> bytes:
        """Return the events that announce `block`, which is still empty."""

    @abstractmethod
    def grown(self, block: Block, piece: str) -> bytes:
        """Return the event that adds `piece` to `block`."""

    @abstractmethod
    def closed(self, block: Block) -> bytes:
        """Return the events that end `block`."""

    @abstractmethod
    def finished(self, usage: Usage) -> bytes:
        """Return the events after the last block."""

    def _take(self, delta: Delta) -> bytes:
        events, blocks, is_streamed = [], self.blocks, self.is_streamed
        for kind, piece, call_id, name in self._pieces(delta):
            if call_id or not blocks or blocks[-1].kind != kind:
                if is_streamed and blocks:
                    events.append(self.closed(blocks[-1]))
                blocks.append(Block(kind, len(blocks), call_id, name))
                if is_streamed:
                    events.append(self.opened(blocks[-1]))
            if piece:
                blocks[-1].pieces.append(piece)
                if is_streamed:
                    events.append(self.grown(blocks[-1], piece))
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
        return b"".join(events)

    def _pieces(self, delta: Delta) -> Iterator[tuple[Kind, str, str, str]]:
        if delta.reasoning and self._shows_reasoning:
            yield "reasoning", delta.reasoning, "", ""
        if delta.text or (delta.finish_reason and not delta.calls and not self.blocks):
            yield "text", delta.text, "", ""
        for call in delta.calls:
            yield "call", call.arguments, call.id or "", call.name or ""
