"""Joins the outputs of steps that follow each other closely.

Every chunk costs the controller, the ingress, the proxy and the client more than its tokens do. A token that is lost
here with its controller is computed again, like any that has not reached the ingress.
"""

import asyncio
from collections.abc import Callable

from lockstep.cluster.controller.requests import RequestTable
from lockstep.cluster.protocol.request import Output


class Outbox:
    """Sends at most once a period, but a request's first and last outputs at once."""

    def __init__(self, period_s: float, requests: RequestTable, send: Callable[[list[Output]], None]) -> None:
        self._period_s, self._requests, self._send = period_s, requests, send
        self._holding: list[str] = []
        """The requests that have been given outputs to hold since the last flush."""
        self._sent_at = 0.0
        self._backstop: asyncio.TimerHandle | None = None

    def put(self, outputs: list[Output]) -> None:
        urgent = []
        for output in outputs:
            record = self._requests[output.id]
            if output.finish_reason or output.error:
                earlier, record.held = record.held, []
                urgent += [_join([*earlier, output])] if output.finish_reason else [*earlier, output]
            elif not record.has_output:
                record.has_output = True
                urgent.append(output)
            else:
                if not record.held:
                    self._holding.append(output.id)
                record.held.append(output)
        loop = asyncio.get_running_loop()
        if loop.time() - self._sent_at >= self._period_s:
            urgent += self._take_held()
        elif self._backstop is None:
            # The next step usually comes first, which spares a wake-up.
            self._backstop = loop.call_at(self._sent_at + 2 * self._period_s, self.flush)
        if urgent:
            self._send(urgent)

    def flush(self) -> None:
        if outputs := self._take_held():
            self._send(outputs)

    def _take_held(self) -> list[Output]:
        if self._backstop is not None:
            self._backstop.cancel()
        self._backstop, self._sent_at = None, asyncio.get_running_loop().time()
        outputs, holding, self._holding = [], self._holding, []
        for request_id in holding:
            if (record := self._requests.get(request_id)) is not None and record.held:
                outputs.append(_join(record.held))
                record.held = []
        return outputs


def _join(outputs: list[Output]) -> Output:
    first, last = outputs[0], outputs[-1]
    if first is last:
        return first
    tokens = [token for output in outputs for token in output.tokens]
    logprobs = first.logprobs and [one for output in outputs for one in output.logprobs or ()]
    return Output(first.id, first.position, tokens, logprobs, last.finish_reason, None, last.cached_tokens)
