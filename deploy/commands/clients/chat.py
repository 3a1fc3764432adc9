"""`lockstep chat`: a conversation in the terminal, with a turn for each line."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from lockstep.deploy.commands.clients.server import Server
from lockstep.deploy.commands.clients.terminal import plain, plain_line
from lockstep.deploy.errors import ServeError

_SILENCE_TIMEOUT_S = 120.0
"""A server that is alive sends a comment every 10 s."""


@dataclass(frozen=True)
class ChatOptions:
    model: str | None = None
    system_prompt: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    quick: str | None = None
    """One message to send, instead of reading any."""


class Conversation:
    def __init__(self, server: Server, client: httpx.Client, options: ChatOptions) -> None:
        self._server, self._client = server, client
        try:
            self.model = server.choose_model(server.read_models(client.get("/v1/models")), options.model)
        except httpx.RequestError as error:
            raise ServeError(server.explain_silence(error)) from None
        fields = {"model": self.model, "max_tokens": options.max_tokens, "temperature": options.temperature}
        self._fields = {name: value for name, value in fields.items() if value is not None} | {"stream": True}
        self._opening = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
        self.clear()

    def clear(self) -> None:
        self._history = list(self._opening)

    def take_turn(self, text: str) -> None:
        """Print the reply as it comes. A turn that fails or is interrupted stays out of the history."""
        messages, pieces = [*self._history, {"role": "user", "content": text}], list[str]()
        try:
            for piece in self._stream(messages):
                pieces.append(piece)
                print(plain(piece), end="", flush=True)
        except BaseException:
            print(end="\n" if pieces else "", flush=True)
            raise
        print(flush=True)
        self._history = [*messages, {"role": "assistant", "content": "".join(pieces)}]

    def _stream(self, messages: list[dict[str, str]]) -> Iterator[str]:
        body, headers = json.dumps(self._fields | {"messages": messages}), {"content-type": "application/json"}
        try:
            with self._client.stream("POST", "/v1/chat/completions", content=body, headers=headers) as response:
                if response.status_code != 200:
                    response.read()
                    raise ServeError(self._server.describe_refusal(response))
                for data in _events(response.iter_bytes()):
                    if data == b"[DONE]":
                        return
                    if piece := _content(data):
                        yield piece
        except httpx.RequestError as error:
            raise ServeError(self._server.describe_failure(error)) from None
        raise ServeError("the connection closed before the reply ended")


def chat(server: Server, options: ChatOptions) -> int:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with httpx.Client(**server.client_options(_SILENCE_TIMEOUT_S)) as client:
        conversation = Conversation(server, client, options)
        if options.quick is not None:
            conversation.take_turn(options.quick)
        elif sys.stdin.isatty():
            _converse(conversation)
        else:
            for line in sys.stdin:
                if not _obey(conversation, line):
                    break
    return 0


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and recall)

    hints = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."
    print(f"Chatting with {plain_line(conversation.model)}. {hints}", file=sys.stderr)
    while True:
        try:
            line = input("> ")
        except EOFError:
            print()
            return
        try:
            if not _obey(conversation, line):
                return
        except KeyboardInterrupt:
            print("(stopped)", file=sys.stderr)
        except ServeError as error:
            print(f"lockstep: {error}", file=sys.stderr)


def _obey(conversation: Conversation, line: str) -> bool:
    """Return whether to go on."""
    text = line.removeprefix("\ufeff").strip()
    if text == "/clear":
        conversation.clear()
    elif text and text != "/exit":
        conversation.take_turn(text)
    return text != "/exit"


def _events(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """httpx's own line reader also breaks at U+2028 and U+0085, which a reply may hold."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))


def _content(data: bytes) -> str:
    try:
        event: dict[str, Any] = json.loads(data)
        if "error" in event:
            raise ServeError(f"the reply failed: {plain_line(event['error']['message'])}")
        return "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ServeError(f"the server sent {plain_line(data[:200])}, which is not part of a chat reply") from None
