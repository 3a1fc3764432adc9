"""`/v1/messages`: a message, and the events that build one."""

import orjson

from lockstep.cluster.ingress.apis.anthropic.request import CountTokensFields, MessagesFields
from lockstep.cluster.ingress.apis.error_shapes import anthropic_error
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.cluster.ingress.inputs.untokenized import count_messages
from lockstep.cluster.ingress.job import Job, Usage
from lockstep.cluster.ingress.outputs.blocks import Block, BlockFormatter
from lockstep.cluster.ingress.outputs.formatter import Json, named_event

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"
"""Nothing checks it, but some clients drop a thinking block whose signature is empty."""


def prepare(data: Json, processor: InputProcessor, max_model_len: int) -> "MessageFormatter":
    count_messages(data, "messages", processor.config.max_messages, max_model_len)
    fields = MessagesFields.check(data)
    job = processor.admit_chat(
        fields.conversation(), fields, max_model_len, max_tokens=fields.max_tokens, constraint=fields.constraint()
    )
    return MessageFormatter(job, fields, processor.config.served_model_names[0])


def count_tokens(data: Json, processor: InputProcessor, max_model_len: int) -> Json:
    count_messages(data, "messages", processor.config.max_messages)
    fields = CountTokensFields.check(data)
    return {"input_tokens": len(processor.chat_tokens(fields.conversation(), max_model_len))}


class MessageFormatter(BlockFormatter):
    def __init__(self, job: Job, fields: MessagesFields, model: str) -> None:
        super().__init__(job, is_streamed=fields.stream, shows_reasoning=fields.thinking.display != "omitted")
        self._head = {"id": f"msg_{job.id}", "type": "message", "role": "assistant", "model": model}

    def whole(self, usage: Usage) -> Json:
        return self._head | {"content": [*map(_content, self.blocks)], **self._stop(), "usage": _usage(usage)}

    def beginning(self, usage: Usage) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        return named_event({"type": "message_start", "message": self._head | empty})

    def opened(self, block: Block) -> bytes:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return named_event({"type": "content_block_start", "index": block.index, "content_block": content})

    def grown(self, block: Block, piece: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return named_event({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}})

    def closed(self, block: Block) -> bytes:
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return named_event({"type": "content_block_delta", "index": block.index, "delta": signature}) + stop

    def finished(self, usage: Usage) -> bytes:
        totals = named_event({"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)})
        return totals + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(anthropic_error(error))

    def _stop(self) -> Json:
        if self.finish_reason == "stop" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {"stop_reason": _STOP_REASONS.get(self.finish_reason or "", "end_turn"), "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """Pass on the model's own text, so that no number is rounded. A call that was cut short has no input."""
    try:
        return orjson.Fragment(arguments) if isinstance(orjson.loads(arguments), dict) else {}
    except orjson.JSONDecodeError:
        return {}


def _usage(usage: Usage) -> Json:
    """Here, unlike in OpenAI's, the cached tokens are not among `input_tokens`."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
