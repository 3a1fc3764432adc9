"""`/v1/responses`: a response, and the events that build one."""

import itertools
import time
from collections.abc import Callable

import orjson
from pydantic_core import to_json

from lockstep.cluster.ingress.apis.error_shapes import openai_error
from lockstep.cluster.ingress.apis.responses.items import flat_name
from lockstep.cluster.ingress.apis.responses.request import ResponsesFields
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.cluster.ingress.inputs.untokenized import count_messages
from lockstep.cluster.ingress.job import Delta, Job, Score, Usage
from lockstep.cluster.ingress.outputs.blocks import Block, BlockFormatter
from lockstep.cluster.ingress.outputs.formatter import Json, named_event

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("reasoning", "text", "tool_choice", "tools", "top_logprobs"),
)
"""The fields of a request that its response repeats."""


def prepare(data: Json, processor: InputProcessor, max_model_len: int) -> "ResponsesFormatter":
    count_messages(data, "input", processor.config.max_messages, max_model_len)
    fields = ResponsesFields.check(data)
    job = processor.admit_chat(
        fields.conversation(),
        fields,
        max_model_len,
        max_tokens=fields.max_tokens if fields.max_output_tokens is None else fields.max_output_tokens,
        logprobs=fields.logprobs,
        constraint=fields.constraint(),
    )
    return ResponsesFormatter(job, fields, processor)


class ResponsesFormatter(BlockFormatter):
    def __init__(self, job: Job, fields: ResponsesFields, processor: InputProcessor) -> None:
        super().__init__(job, is_streamed=fields.stream)
        self._tokenizer = processor.tokenizer
        self._numbers = itertools.count()
        self._namespaced = {
            flat_name(namespace, function.name): {"namespace": namespace, "name": function.name}
            for namespace, function in fields.functions()
            if namespace
        }
        # Each is formatted once, and goes with the next piece of text. `_scores_of` is by block.
        self._unsent_scores: list[orjson.Fragment] = []
        self._scores_of: dict[int, list[orjson.Fragment]] = {}
        sampling = job.prompts[0].sampling
        self._head: Json = {
            "id": f"resp_{job.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": processor.config.served_model_names[0],
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            "truncation": "disabled",
            # A schema may hold an integer past 64 bits, which orjson cannot write.
            **{name: orjson.Fragment(to_json(getattr(fields, name), inf_nan_mode="null")) for name in _REPEATED},
        }

    def body(self, deltas: list[Delta], usage: Usage) -> bytes:
        self._unsent_scores += map(self._scored, deltas[0].scores or ())
        return super().body(deltas, usage)

    def events(self, deltas: list[Delta], count_usage: Callable[[], Usage]) -> bytes:
        for delta in deltas:
            self._unsent_scores += map(self._scored, delta.scores or ())
        return super().events(deltas, count_usage)

    def whole(self, usage: Usage) -> Json:
        for block in self.blocks:
            if block.kind == "text":
                self._claim_scores(block)
        output = [self._item(block, self._status(block)) for block in self.blocks]
        if self.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", output=output, usage=_usage(usage), incomplete_details=details)
        return self._response("completed", output=output, usage=_usage(usage))

    def beginning(self, usage: Usage | None) -> bytes:
        response = self._response("in_progress")
        return self._event("response.created", response=response) + self._event(
            "response.in_progress", response=response
        )

    def opened(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return self._event("response.output_item.added", output_index=block.index, item=item)
        added = self._event("response.output_item.added", output_index=block.index, item=item | {"content": []})
        return added + self._event_in(block, "response.content_part.added", part=item["content"][0])

    def grown(self, block: Block, piece: str) -> bytes:
        if block.kind == "text":
            return self._event_in(block, "response.output_text.delta", delta=piece, logprobs=self._claim_scores(block))
        return self._event_in(block, f"{_EVENT_STEMS[block.kind]}.delta", delta=piece)

    def closed(self, block: Block) -> bytes:
        events, done = b"", f"{_EVENT_STEMS[block.kind]}.done"
        if block.kind == "text" and self._unsent_scores:
            events += self.grown(block, "")  # Those of tokens with no text, such as the one that ends a reply.
        item = self._item(block, self._status(block))
        if block.kind == "call":
            events += self._event_in(block, done, name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            events += self._event_in(block, done, **{name: part[name] for name in ("text", "logprobs") if name in part})
            events += self._event_in(block, "response.content_part.done", part=part)
        return events + self._event("response.output_item.done", output_index=block.index, item=item)

    def finished(self, usage: Usage) -> bytes:
        response = self.whole(usage)
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> bytes:
        """Some clients heed only the `error` event, and by its inner object; others only `response.failed`."""
        events = b"" if self._has_begun else self.beginning(None)
        events += self._event("error", code=error.code, message=error.message, param=error.param, **openai_error(error))
        output = [self._item(block, "incomplete" if block is self.blocks[-1] else "completed") for block in self.blocks]
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        failed = self._response("failed", output=output, error={"code": code, "message": error.message})
        return events + self._event("response.failed", response=failed)

    def _event(self, kind: str, **content: object) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers), **content})

    def _event_in(self, block: Block, kind: str, **content: object) -> bytes:
        if block.kind != "call":
            content["content_index"] = 0
        return self._event(kind, item_id=self._id(block), output_index=block.index, **content)

    def _response(self, status: str, **content: object) -> Json:
        empty: Json = {"status": status, "output": [], "usage": None, "error": None, "incomplete_details": None}
        return self._head | empty | content

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.job.id}_{block.index}"

    def _status(self, block: Block) -> str:
        return "incomplete" if self.finish_reason == "length" and block is self.blocks[-1] else "completed"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            name = self._namespaced.get(block.name) or {"name": block.name}
            return item | {"type": "function_call", "call_id": block.call_id, **name, "arguments": block.text}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        scores = self._scores_of.get(block.index, [])
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _claim_scores(self, block: Block) -> list[orjson.Fragment]:
        scores, self._unsent_scores = self._unsent_scores, []
        self._scores_of.setdefault(block.index, []).extend(scores)
        return scores

    def _scored(self, score: Score) -> orjson.Fragment:
        assert score.logprobs, "only an echoed token has no logprob, and a response echoes nothing"
        top = list(map(self._token, score.logprobs.top_ids, score.logprobs.top_logprobs))
        return orjson.Fragment(orjson.dumps(self._token(score.token, score.logprobs.logprob) | {"top_logprobs": top}))

    def _token(self, token: int, logprob: float) -> Json:
        name, raw = self._tokenizer.spell(token)
        return {"token": name, "logprob": logprob, "bytes": [*raw]}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
