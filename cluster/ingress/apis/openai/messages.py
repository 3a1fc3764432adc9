"""A chat's messages and tools as OpenAI spells them, and the `Conversation` that they make."""

from typing import Any, Literal

from pydantic import Field, field_validator

from lockstep.cluster.ingress.conversation import Call, Conversation, Message, NamedTool, Role, Tool, ToolChoice
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.options import Checked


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
    role: Role
    content: list[TextPart] = Field([], fail_fast=True)
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    function_call: FunctionCall | None = None
    """A call in the form that `tool_calls` replaced."""

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _in_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def neutral(self) -> Message:
        calls = [ToolCall(function=self.function_call)] if self.function_call else self.tool_calls
        return Message(
            self.role,
            "\n".join(part.text for part in self.content),
            self.name,
            self.reasoning or self.reasoning_content,
            [Call(call.id, call.function.name, call.function.arguments) for call in calls],
            self.tool_call_id,
        )


class Function(Checked):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(Checked):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Checked):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool] = Field(fail_fast=True)


class AllowedToolsChoice(Checked):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ConversationFields(Checked):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    """By default, whenever the final message is not continued."""
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _name_the_forms(cls, choice: Any, validate: Any) -> Any:
        """A union's own error would speak of its first member alone."""
        try:
            return validate(choice)
        except ValueError:
            raise ValueError("It should be auto, none, required, a named function or allowed_tools") from None

    def conversation(self) -> Conversation:
        functions, choice = self._tools_and_choice()
        effort = self.reasoning_effort
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return Conversation(
            messages=[message.neutral() for message in self.messages],
            tools=[Tool(one.name, one.description, one.parameters, one.strict) for one in functions],
            tool_choice=choice,
            parallel_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            template_variables=thinking | self.chat_template_kwargs,
        )

    def _tools_and_choice(self) -> tuple[list[Function], ToolChoice]:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, FunctionTool):
            return functions, NamedTool(choice.function.name)
        if not isinstance(choice, AllowedToolsChoice):
            return functions, choice
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        if unknown := allowed - {function.name for function in functions}:
            message = f"`tool_choice` allows {min(unknown)[:256]!r}, which is not among `tools`."
            raise ApiError(message, param="tool_choice")
        return [function for function in functions if function.name in allowed], choice.allowed_tools.mode
