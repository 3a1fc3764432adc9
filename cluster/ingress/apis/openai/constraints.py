"""The fields that hold a reply's text to a form: OpenAI's `response_format`, and vLLM's in both spellings."""

from typing import Any, Literal

from pydantic import Field

from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.conversation import Constraint
from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.inputs.body import JsonReader
from lockstep.cluster.ingress.options import Checked


class JsonSchemaFormat(Checked):
    name: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False
    """The schema is enforced either way."""


class ResponseFormat(Checked):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Checked):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False
    whitespace_pattern: None = None
    structural_tag: None = None


class ConstraintFields(Checked):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    guided_grammar: str | None = None

    def constraint(self, config: IngressConfig) -> Constraint | None:
        form, outputs = self.response_format, self.structured_outputs
        if form.type == "json_schema" and form.json_schema is None:
            raise ApiError("`response_format.json_schema` is required.", param="response_format")
        schema = form.json_schema.json_schema if form.json_schema and form.type == "json_schema" else None
        candidates = [
            Constraint("json_object", form.type == "json_object" or None, "response_format"),
            Constraint("json_schema", schema, "response_format"),
            Constraint("json_object", outputs.json_object or None, "structured_outputs"),
            Constraint("json_schema", outputs.json_schema, "structured_outputs"),
            Constraint("regex", outputs.regex, "structured_outputs"),
            Constraint("choice", outputs.choice, "structured_outputs"),
            Constraint("grammar", outputs.grammar, "structured_outputs"),
            Constraint("json_schema", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
        ]
        given = [one for one in candidates if one.value is not None]
        if len(given) > 1:
            named = " and ".join(f"{one.kind} (`{one.field}`)" for one in given[:2])
            raise ApiError(f"The reply cannot be held to both {named}. Keep one.", param=given[1].field)
        return _with_schema_parsed(given[0], config) if given else None


def _with_schema_parsed(constraint: Constraint, config: IngressConfig) -> Constraint:
    if constraint.kind != "json_schema" or not isinstance(constraint.value, str):
        return constraint
    try:
        schema = JsonReader(config.max_json_depth, config.max_json_items).parse_object(constraint.value.encode())
    except ApiError as error:
        message = f"`{constraint.field}` holds no schema. {error.message.replace('The body', 'The text')}"
        raise ApiError(message, param=constraint.field) from None
    return Constraint("json_schema", schema, constraint.field)
