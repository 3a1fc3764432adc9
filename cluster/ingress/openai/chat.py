"""`/v1/chat/completions`."""

from functools import partial
from typing import Any, Literal

from pydantic import Field, field_validator

from cluster.ingress.body import JsonReader, TooManyItemsError
from cluster.ingress.errors import ApiError
from cluster.ingress.intake import Draft, Intake
from cluster.ingress.job import Delta, Score
from cluster.ingress.openai.fields import SharedFields
from cluster.ingress.openai.reply import Json, Reply
from cluster.ingress.options import Checked
from cluster.ingress.text.chat_template import RESERVED_VARIABLES, Message
from workers.sampling import MAX_LOGPROBS


class TextPart(Checked):
    type: Literal["text"]
    text: str


class FunctionCall(Checked):
    name: str
    arguments: Any = ""


class ToolCall(Checked):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Checked):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[TextPart] = Field([], fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _in_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatFields(SharedFields):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    echo: Literal[False] = False
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    """By default, whenever the final message is not continued."""
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})


def prepare(data: Json, intake: Intake, max_model_len: int) -> Reply:
    fields = ChatFields.check(data)
    intake.check_model(fields.model)
    _refuse_conflicts(fields)
    template = intake.chat_template
    reader = JsonReader(intake.config.max_json_depth, intake.config.max_json_items)
    rendered = template.render(
        [_for_template(message, reader) for message in fields.messages],
        fields.chat_template_kwargs,
        add_generation_prompt=fields.add_generation_prompt is not False and not fields.continue_final_message,
        continue_final_message=fields.continue_final_message,
    )
    draft = Draft(
        prompts=[rendered],
        prompt_field="messages",
        encode=partial(template.encode, add_special_tokens=fields.add_special_tokens),
        options=fields,
        max_tokens=fields.token_limit,
        logprobs=fields.top_logprobs if fields.logprobs else None,
    )
    return ChatReply(intake.admit(draft, max_model_len), fields, intake)


def _refuse_conflicts(fields: ChatFields) -> None:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    if fields.add_generation_prompt and fields.continue_final_message:
        message = "`add_generation_prompt` starts a new message, so `continue_final_message` cannot be set too."
        raise ApiError(message, param="continue_final_message")
    if reserved := RESERVED_VARIABLES.intersection(fields.chat_template_kwargs):
        message = f"`chat_template_kwargs` cannot set {min(reserved)!r}. Use the field of that name."
        raise ApiError(message, param="chat_template_kwargs")


def _for_template(message: ChatMessage, reader: JsonReader) -> Message:
    """Templates test for keys, join `content` to strings and expect arguments to be objects."""
    plain = message.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
    plain["content"] = "\n".join(part.text for part in message.content)
    if message.tool_calls:
        plain["tool_calls"] = [
            call.model_dump(exclude_none=True, exclude={"function"})
            | {
                "function": {
                    "name": call.function.name,
                    "arguments": _arguments(call.function, reader),
                }
            }
            for call in message.tool_calls
        ]
    return plain


def _arguments(call: FunctionCall, reader: JsonReader) -> Json:
    if isinstance(call.arguments, dict):
        return call.arguments
    if not call.arguments:
        return {}
    if isinstance(call.arguments, str):
        try:
            return reader.parse_object(call.arguments.encode())
        except TooManyItemsError:
            raise
        except ApiError:
            pass  # A model wrote this, and the client must replay it. Refusing would end the conversation for good.
    return {"arguments": call.arguments}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _envelope(self, deltas: list[Delta]) -> Json:
        envelope = super()._envelope(deltas)
        if self.fields.return_token_ids and deltas[0].is_first:
            envelope["prompt_token_ids"] = self.job.prompts[0].tokens
        return envelope

    def _content(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text} if delta.is_first else {"content": delta.text}
        logprobs = None if delta.scores is None else {"content": [self._scored(one) for one in delta.scores]}
        return {"delta" if self.fields.stream else "message": message, "logprobs": logprobs}

    def _scored(self, score: Score) -> Json:
        logprobs = score.logprobs
        assert logprobs, "only an echoed token has no logprob, and a chat echoes nothing"
        top = list(map(self._token, logprobs.top_ids, logprobs.top_logprobs))
        return self._token(score.token, logprobs.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_name(token),
            "logprob": logprob,
            "bytes": [*self._tokenizer.spell(token)[1]],
        }
