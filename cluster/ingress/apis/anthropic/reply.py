"""`/v1/messages`: a message, and the events that build one."""

from collections.abc import Callable
from typing import Any

import orjson

from lockstep.cluster.ingress.apis.anthropic.request import CountTokensFields, MessagesFields
from lockstep.cluster.ingress.apis.anthropic.shapes import (
    BlockDelta,
    ContentBlock,
    MessageEvent,
    MessageReply,
    MessageStop,
    MessageUsage,
    TokenCount,
)
from lockstep.cluster.ingress.apis.error_shapes import anthropic_error
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.cluster.ingress.inputs.untokenized import count_messages
from lockstep.cluster.ingress.job import Job, Usage
from lockstep.cluster.ingress.outputs.blocks import Block, BlockFormatter
from lockstep.cluster.ingress.outputs.formatter import Json, named_event, verbatim

_event: Callable[[MessageEvent], bytes] = named_event
_SIGNATURE = "unsigned"
"""Nothing checks it, but some clients drop a thinking block whose signature is empty."""


def prepare(data: Json, processor: InputProcessor, max_model_len: int) -> "MessageFormatter":
    count_messages(data, "messages", processor.config.max_messages, max_model_len)
    fields = MessagesFields.check(data)
    job = processor.admit_chat(
        fields.conversation(), fields, max_model_len, max_tokens=fields.max_tokens, constraint=fields.constraint()
    )
    return MessageFormatter(job, fields, processor.config.served_model_names[0])


def count_tokens(data: Json, processor: InputProcessor, max_model_len: int) -> TokenCount:
    count_messages(data, "messages", processor.config.max_messages)
    fields = CountTokensFields.check(data)
    return {"input_tokens": len(processor.chat_tokens(fields.conversation(), max_model_len))}


class MessageFormatter(BlockFormatter):
    def __init__(self, job: Job, fields: MessagesFields, model: str) -> None:
        super().__init__(job, is_streamed=fields.stream, shows_reasoning=fields.thinking.display != "omitted")
        self._model = model

    def whole(self, usage: Usage) -> MessageReply:
        return self._message([*map(_content, self.blocks)], self._stop(), usage)

    def beginning(self, usage: Usage) -> bytes:
        empty = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return _event({"type": "message_start", "message": empty})

    def opened(self, block: Block) -> bytes:
        return _event({"type": "content_block_start", "index": block.index, "content_block": _content(block, "")})

    def grown(self, block: Block, piece: str) -> bytes:
        delta: BlockDelta
        if block.kind == "text":
            delta = {"type": "text_delta", "text": piece}
        elif block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": piece}
        else:
            delta = {"type": "input_json_delta", "partial_json": piece}
        return _event({"type": "content_block_delta", "index": block.index, "delta": delta})

    def closed(self, block: Block) -> bytes:
        stop = _event({"type": "content_block_stop", "index": block.index})
        if block.kind != "reasoning":
            return stop
        signature: BlockDelta = {"type": "signature_delta", "signature": _SIGNATURE}
        return _event({"type": "content_block_delta", "index": block.index, "delta": signature}) + stop

    def finished(self, usage: Usage) -> bytes:
        totals = _event({"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)})
        return totals + _event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(anthropic_error(error))

    def _message(self, content: list[ContentBlock], stop: MessageStop, usage: Usage) -> MessageReply:
        return {
            "id": f"msg_{self.job.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **stop,
            "usage": _usage(usage),
        }

    def _stop(self) -> MessageStop:
        reason = self.finish_reason
        if reason == "stop" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {
            "stop_reason": "max_tokens" if reason == "length" else "tool_use" if reason == "tool_calls" else "end_turn",
            "stop_sequence": None,
        }


def _content(block: Block, signature: str = _SIGNATURE) -> ContentBlock:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> dict[str, Any]:
    """Pass on the model's own text, so that no number is rounded. A call that was cut short has no input."""
    try:
        return verbatim(arguments) if isinstance(orjson.loads(arguments), dict) else {}
    except orjson.JSONDecodeError:
        return {}


def _usage(usage: Usage) -> MessageUsage:
    """Here, unlike in OpenAI's, the cached tokens are not among `input_tokens`."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
