"""`/v1/chat/completions`."""

from pydantic import Field

from lockstep.cluster.ingress.apis.openai.fields import SharedFields
from lockstep.cluster.ingress.apis.openai.messages import ConversationFields
from lockstep.cluster.ingress.apis.openai.reply import ChoicesFormatter
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.formats.builder import CallDelta
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.cluster.ingress.inputs.untokenized import count_messages
from lockstep.cluster.ingress.job import Delta, Job, Score
from lockstep.cluster.ingress.outputs.formatter import Json
from lockstep.workers.protocol.sampling import MAX_LOGPROBS


class ChatFields(ConversationFields, SharedFields):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    """Starts the reply with the final message, which is the assistant's."""
    include_reasoning: bool = True


def prepare(data: Json, processor: InputProcessor, max_model_len: int) -> "ChatFormatter":
    count_messages(data, "messages", processor.config.max_messages, max_model_len)
    fields = ChatFields.check(data)
    _refuse_conflicts(fields, processor)
    job = processor.admit_chat(
        fields.conversation(),
        fields,
        max_model_len,
        max_tokens=fields.token_limit,
        logprobs=fields.top_logprobs if fields.logprobs else None,
        prompt_logprobs=fields.prompt_logprobs,
        constraint=fields.constraint(processor.config),
    )
    return ChatFormatter(job, fields, processor)


def _refuse_conflicts(fields: ChatFields, processor: InputProcessor) -> None:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    if fields.echo and fields.messages[-1].role != "assistant":
        raise ApiError("`echo` repeats the final message, which must be the assistant's.", param="echo")
    if fields.reasoning_effort not in (None, "none") and not processor.prompter.takes_effort(bool(fields.tools)):
        message = "This model's chat template has no setting for `reasoning_effort`. Leave it out."
        raise ApiError(message, param="reasoning_effort", code="unsupported_parameter")


class ChatFormatter(ChoicesFormatter):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, job: Job, fields: ChatFields, processor: InputProcessor) -> None:
        super().__init__(job, fields, processor)
        self._echo = fields.messages[-1].neutral().content if fields.echo else ""
        self._shows_reasoning = fields.include_reasoning
        self._callers: set[int] = set()
        """The choices that have called a tool."""

    def _envelope(self, deltas: list[Delta]) -> Json:
        envelope = super()._envelope(deltas)
        if self.fields.return_token_ids and deltas[0].is_first:
            envelope["prompt_token_ids"] = self.job.prompts[0].tokens
        if self.fields.prompt_logprobs is not None:
            envelope["prompt_logprobs"] = self._prompt_logprobs(deltas[0])
        return envelope

    def _content(self, delta: Delta) -> Json:
        logprobs = None if delta.scores is None else {"content": [self._scored(one) for one in delta.scores]}
        return {"delta" if self.fields.stream else "message": self._message(delta), "logprobs": logprobs}

    def _message(self, delta: Delta) -> Json:
        text = self._echo + delta.text if delta.is_first else delta.text
        message: Json = {"role": "assistant", "content": text} if delta.is_first else {"content": text}
        if delta.reasoning and self._shows_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            self._callers.add(delta.index)
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        # A reply of calls alone has null content, and only its end shows that a reply is not one.
        if not text and self.job.reply_spec.tools and (delta.index in self._callers or not delta.finish_reason):
            if delta.is_first:
                message["content"] = None
            else:
                del message["content"]
        return message

    def _call(self, call: CallDelta) -> Json:
        place = {"index": call.index} if self.fields.stream else {}
        if call.id is None:
            return place | {"function": {"arguments": call.arguments}}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _scored(self, score: Score) -> Json:
        logprobs = score.logprobs
        assert logprobs, "only a prompt's first token has no logprob"
        top = list(map(self._token, logprobs.top_ids, logprobs.top_logprobs))
        return self._token(score.token, logprobs.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_name(token),
            "logprob": logprob,
            "bytes": [*self._tokenizer.spell(token)[1]],
        }
