"""How completions and chat stream: chunks without names, perhaps one of usage, and an end mark."""

from collections.abc import Callable

from lockstep.cluster.ingress.apis.error_shapes import openai_error
from lockstep.cluster.ingress.apis.openai.reply import Reply, event
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.job import Delta, Usage
from lockstep.cluster.ingress.outputs.formatter import ResponseFormatter

_DONE = b"data: [DONE]\n\n"


class ChunkFormatter(ResponseFormatter):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.job, is_streamed=reply.fields.stream)
        self._reply = reply
        self._options = reply.fields.stream_options

    def body(self, deltas: list[Delta], usage: Usage) -> bytes:
        return self._reply.body(deltas, usage)

    def events(self, deltas: list[Delta], count_usage: Callable[[], Usage]) -> bytes:
        return self._reply.chunks(deltas, count_usage() if self._options.continuous_usage_stats else None)

    def ending(self, usage: Usage) -> bytes:
        return self._reply.usage_chunk(usage) + _DONE if self._options.include_usage else _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(openai_error(error)) + _DONE
