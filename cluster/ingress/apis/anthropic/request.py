"""The fields of `/v1/messages` and `/v1/messages/count_tokens`, and the conversation that they make."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from lockstep.cluster.ingress.apis.anthropic.content import TextBlocks, Turn
from lockstep.cluster.ingress.apis.turns import join_turns
from lockstep.cluster.ingress.conversation import Constraint, Conversation, Message, NamedTool, Tool, ToolChoice
from lockstep.cluster.ingress.formats.base import to_json
from lockstep.cluster.ingress.inputs.unsupported import CHAT_ONLY, VLLM_EXTRAS, Unsupported, refuse_unsupported
from lockstep.cluster.ingress.options import MAX_STOP_STRINGS, Checked, Options, StopString

UNSUPPORTED: Unsupported = {
    **VLLM_EXTRAS,
    **CHAT_ONLY,
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "stop": ([],),
    "thread": (),
}
_BILLING_BLOCK = "x-anthropic-billing-header:"
"""Claude Code opens `system` with this. It changes with each request, which would defeat the prefix cache."""
_MODES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}


class ClientTool(Checked):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False

    def tool(self) -> Tool:
        """Templates have no place for examples, so the description gives them."""
        lines = [self.description, *(f"Example input: {to_json(example)}" for example in self.input_examples)]
        return Tool(self.name, "\n".join(filter(None, lines)), self.input_schema, self.strict)


class ModeChoice(Checked):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Checked):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Checked):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Checked):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Checked):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class CountTokensFields(Checked):
    """All that goes into the prompt."""

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: TextBlocks = Field([])
    tools: list[ClientTool] = Field([], fail_fast=True)
    tool_choice: Annotated[ModeChoice | NamedChoice, Field(discriminator="type")] = ModeChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field({})

    @classmethod
    def check(cls, data: dict[str, Any]) -> Self:
        refuse_unsupported(data, UNSUPPORTED)
        return super().check(data)

    def conversation(self) -> Conversation:
        system = [Message("system", block.text) for block in self.system if not block.text.startswith(_BILLING_BLOCK)]
        messages = join_turns(
            [*(one for one in system if one.content), *(one for turn in self.messages for one in turn.messages())]
        )
        final, choice = messages[-1], self.tool_choice
        if len(messages) > 1 and final == Message("assistant", calls=[]):
            del messages[-1]  # An empty prefill asks for nothing.
        variables: dict[str, Any] = {"enable_thinking": self.thinking.type != "disabled"}
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return Conversation(
            messages=messages,
            tools=[tool.tool() for tool in self.tools],
            tool_choice=NamedTool(choice.name) if isinstance(choice, NamedChoice) else _MODES[choice.type],
            parallel_calls=not choice.disable_parallel_tool_use,
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].calls,
            template_variables=variables | self.chat_template_kwargs,
        )


class MessagesFields(Options, CountTokensFields):
    max_tokens: int = Field(ge=0)
    stop: list[StopString] = Field([], alias="stop_sequences", max_length=MAX_STOP_STRINGS, fail_fast=True)
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    stream: bool = False

    def constraint(self) -> Constraint | None:
        for field, format_ in (("output_config", self.output_config.format), ("output_format", self.output_format)):
            if format_ is not None:
                return Constraint("json_schema", format_.schema_, field)
        return None
