"""The fields of `/v1/responses`, and the conversation that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, Tag

from lockstep.cluster.ingress.apis.responses.items import Item, flat_name
from lockstep.cluster.ingress.apis.turns import by_type, join_turns, or_string
from lockstep.cluster.ingress.conversation import Constraint, Conversation, Message, NamedTool, Tool, ToolChoice
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.inputs.unsupported import CHAT_ONLY, VLLM_EXTRAS, Unsupported, refuse_unsupported
from lockstep.cluster.ingress.options import Checked, Options
from lockstep.workers.protocol.sampling import MAX_LOGPROBS

STATEFUL: Unsupported = {
    "background": (False,),
    "conversation": (),
    "previous_response_id": ("",),
    "prompt": (),
    "store": (False,),
}
UNSUPPORTED: Unsupported = {
    **VLLM_EXTRAS,
    **CHAT_ONLY,
    "context_management": ([],),
    "moderation": (),
    "truncation": ("disabled",),
}
_ONLY_FUNCTIONS = "Only function tools are supported, alone or in a namespace. Leave out hosted and custom ones"


class ResponseFunction(Checked):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class NamespaceTool(Checked):
    type: Literal["namespace"]
    name: str = Field(max_length=256)
    description: str = ""
    tools: list[ResponseFunction] = Field(fail_fast=True)


class FunctionChoice(Checked):
    type: Literal["function"]
    name: str


class AllowedFunctions(Checked):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionChoice] = Field(fail_fast=True)


_AnyTool = Annotated[
    Annotated[ResponseFunction, Tag("function")] | Annotated[NamespaceTool, Tag("namespace")], by_type(_ONLY_FUNCTIONS)
]
_AnyChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[FunctionChoice, Tag("function")]
    | Annotated[AllowedFunctions, Tag("allowed_tools")],
    by_type("It should be auto, none, required, a function or allowed_tools", of_string="mode"),
]


class PlainFormat(Checked):
    type: Literal["text", "json_object"]


class SchemaFormat(Checked):
    type: Literal["json_schema"]
    name: str = "response"
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class TextConfig(Checked):
    format: Annotated[
        Annotated[PlainFormat, Tag("text")]
        | Annotated[PlainFormat, Tag("json_object")]
        | Annotated[SchemaFormat, Tag("json_schema")],
        by_type("Its type should be text, json_object or json_schema"),
    ] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningConfig(Checked):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesFields(Options):
    model: str | None = None
    input: Annotated[list[Item], Field(min_length=1, fail_fast=True), or_string(list[Item], "content", role="user")]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[_AnyTool] = Field([], fail_fast=True)
    tool_choice: _AnyChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = Field([], fail_fast=True)
    """Only "message.output_text.logprobs" adds anything."""
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, str] = Field({}, max_length=64, fail_fast=True)
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    @classmethod
    def check(cls, data: dict[str, Any]) -> Self:
        refuse_unsupported(data, STATEFUL, "This server stores nothing: send the whole conversation in `input`.")
        refuse_unsupported(data, UNSUPPORTED)
        return super().check(data)

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def functions(self) -> Iterator[tuple[str | None, ResponseFunction]]:
        """Yield each function with its namespace."""
        for tool in self.tools:
            if isinstance(tool, ResponseFunction):
                yield None, tool
            else:
                yield from ((tool.name, function) for function in tool.tools)

    def constraint(self) -> Constraint | None:
        format_ = self.text.format
        if isinstance(format_, SchemaFormat):
            return Constraint("json_schema", format_.schema_, "text")
        return Constraint("json_object", field="text") if format_.type == "json_object" else None

    def conversation(self) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += [item.message() for item in self.input]
        tools, choice = self._tools_and_choice()
        effort = self.reasoning.effort
        thinking = {} if effort is None else {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return Conversation(
            messages=join_turns(messages),
            tools=tools,
            tool_choice=choice,
            parallel_calls=self.parallel_tool_calls,
            template_variables=thinking | self.chat_template_kwargs,
            field="input",
        )

    def _tools_and_choice(self) -> tuple[list[Tool], ToolChoice]:
        tools = [
            Tool(flat_name(namespace, function.name), function.description, function.parameters, function.strict)
            for namespace, function in self.functions()
        ]
        choice = self.tool_choice
        if isinstance(choice, FunctionChoice):
            return tools, NamedTool(choice.name)
        if isinstance(choice, str):
            return tools, choice
        allowed = {function.name for function in choice.tools}
        if unknown := allowed.difference(tool.name for tool in tools):
            raise ApiError(
                f"`tool_choice` allows {min(unknown)[:200]!r}, which is not in `tools`.", param="tool_choice"
            )
        return [tool for tool in tools if tool.name in allowed], choice.mode
