"""Words a conversation as the served model's prompt."""

from typing import Any

from cluster.ingress.body import JsonReader, TooManyItemsError
from cluster.ingress.config import IngressConfig
from cluster.ingress.conversation import Call, Conversation, Message
from cluster.ingress.errors import ApiError
from cluster.ingress.text.chat_template import RESERVED_VARIABLES, ChatTemplate


def render(conversation: Conversation, template: ChatTemplate, config: IngressConfig) -> str:
    if conversation.add_generation_prompt and conversation.continue_final_message:
        message = "`add_generation_prompt` starts a new message, so `continue_final_message` cannot be set too."
        raise ApiError(message, param="continue_final_message")
    if reserved := RESERVED_VARIABLES.intersection(conversation.template_variables):
        message = f"`chat_template_kwargs` cannot set {min(reserved)!r}. Use the field of that name."
        raise ApiError(message, param="chat_template_kwargs")
    reader = JsonReader(config.max_json_depth, config.max_json_items)
    continues = conversation.continue_final_message
    return template.render(
        [_for_template(message, reader) for message in conversation.messages],
        dict(conversation.template_variables),
        add_generation_prompt=conversation.add_generation_prompt is not False and not continues,
        continue_final_message=continues,
    )


def _for_template(message: Message, reader: JsonReader) -> dict[str, Any]:
    plain: dict[str, Any] = {"role": message.role, "content": message.content}
    optional = {"name": message.name, "reasoning_content": message.reasoning, "tool_call_id": message.call_id}
    plain |= {key: value for key, value in optional.items() if value is not None}
    if message.calls:
        plain["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call, reader)}}
            for call in message.calls
        ]
    return plain


def _arguments(call: Call, reader: JsonReader) -> dict[str, Any]:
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
            pass
    return {"arguments": call.arguments}
