"""A streamed reply, read after the run from the pieces in which it came."""

import json
from dataclasses import dataclass
from typing import Any

Arrivals = list[tuple[float, bytes]]


class ReplyError(Exception):
    """The server did not do the work that was asked of it, so there is nothing to time."""


@dataclass(frozen=True)
class Reply:
    began_at: float
    chunk_times: list[float]
    """When each chunk of the output came. A chunk may hold several tokens."""
    input_tokens: int
    output_tokens: int


def read_reply(began_at: float, arrivals: Arrivals, output_tokens: int) -> Reply:
    """Raise `ReplyError` unless the stream is whole."""
    try:
        times, usage = _read_events(arrivals)
        if not usage or not times:
            raise ReplyError("a stream ended without its output or its usage")
        reply = Reply(began_at, times, int(usage["prompt_tokens"]), int(usage["completion_tokens"]))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ReplyError(f"a stream is not in OpenAI's format ({error!r})") from None
    if reply.output_tokens != output_tokens:
        raise ReplyError(
            f"a reply has {reply.output_tokens} tokens, not {output_tokens}: the server must honour ignore_eos, "
            "and have a context long enough"
        )
    return reply


def _read_events(arrivals: Arrivals) -> tuple[list[float], Any]:
    times: list[float] = []
    usage, unfinished = None, b""
    for at, piece in arrivals:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                continue
            event = json.loads(data)
            if event.get("error"):
                raise ReplyError(f"a stream ended in an error: {event['error']}")
            usage = event.get("usage") or usage
            times += [at for choice in event.get("choices") or [] if _holds_tokens(choice, is_first=not times)]
    return times, usage


def _holds_tokens(choice: dict[str, Any], *, is_first: bool) -> bool:
    """Some tokens have no text. But a chat's role, or a finish reason, may come in a chunk that has no token."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
        return True
    return is_first if choice.get("finish_reason") else not delta.get("role")
