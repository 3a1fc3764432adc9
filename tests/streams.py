"""One streamed completion, read on a thread while something happens to the server."""

import json
import threading
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any, Self

import httpx


class Stream(threading.Thread):
    def __init__(self, http: httpx.Client, body: dict[str, Any], leave_after: int | None = None) -> None:
        """With `leave_after`, hang up after that many chunks."""
        super().__init__(daemon=True)
        self._http, self._body, self._leave_after = http, body, leave_after
        self.texts: defaultdict[int, str] = defaultdict(str)
        self.tokens: defaultdict[int, list[int]] = defaultdict(list)
        self.finish_reasons: list[tuple[int, str]] = []
        self.arrivals: list[float] = []
        self.error: str | None = None
        self.done = False
        """Whether it reached `[DONE]`."""
        self.start()

    @property
    def outcome(self) -> tuple[object, ...]:
        """All that must be the same with and without a fault."""
        return self.done, self.error, dict(self.texts), dict(self.tokens), sorted(self.finish_reasons)

    def longest_pause_s(self, after: float = 0, before: float = float("inf")) -> float:
        """Of the gaps between chunks that overlap those times."""
        return max((b - a for a, b in pairwise(self.arrivals) if b > after and a < before), default=0.0)

    def leave(self) -> None:
        """Hang up at the next chunk."""
        self._leave_after = 0

    def wait(self) -> Self:
        self.join()  # The client's timeout bounds it.
        return self

    def run(self) -> None:
        body = self._body | {"stream": True, "return_token_ids": True}
        try:
            with self._http.stream("POST", "/v1/completions", json=body) as response:
                if response.status_code != 200:
                    self.error = f"{response.status_code} {response.read().decode()}"
                    return
                for line in response.iter_lines():
                    self.done |= line == "data: [DONE]"
                    if line.startswith("data: {"):
                        self._take(json.loads(line.removeprefix("data: ")))
                        if self._leave_after is not None and len(self.arrivals) >= self._leave_after:
                            return
        except httpx.TransportError as error:
            self.error = repr(error)

    def _take(self, chunk: dict[str, Any]) -> None:
        self.arrivals.append(time.monotonic())
        if "error" in chunk:
            self.error = json.dumps(chunk["error"])
        for choice in chunk.get("choices", []):
            self.texts[choice["index"]] += choice["text"]
            self.tokens[choice["index"]] += choice.get("token_ids") or []
            if choice["finish_reason"]:
                self.finish_reasons.append((choice["index"], choice["finish_reason"]))
