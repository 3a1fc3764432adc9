"""Builds the OpenAPI document. Request schemas come from the classes that check the requests."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from lockstep.cluster.ingress.apis.error_shapes import is_anthropic_route
from lockstep.cluster.ingress.http.openapi.operations import ERRORS, OPERATIONS, Operation
from lockstep.cluster.ingress.http.openapi.plain_replies import AnthropicError, Error
from lockstep.cluster.ingress.options import Checked
from lockstep.cluster.ingress.outputs.formatter import Json

_DESCRIPTION = (
    "In a request, a null is an absent field. Unknown fields are ignored, but a known one that is not supported "
    "gets a 400. With `stream`, the reply is server-sent events, and a failure after the first of them is an event too."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

_References = Mapping[Any, JsonSchemaValue]


class _AsChecked(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """A request may give null for any field that it may leave out."""
        described = super().model_schema(schema)
        if issubclass(schema["cls"], Checked):
            properties, required = described["properties"], described.get("required", ())
            described["properties"] = {
                name: field if name in required else _or_null(field) for name, field in properties.items()
            }
        return described

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _or_null(field: JsonSchemaValue) -> JsonSchemaValue:
    notes: Json = {key: field[key] for key in ("default", "description") if key in field}
    rest = {key: value for key, value in field.items() if key not in notes}
    forms = rest["anyOf"] if set(rest) == {"anyOf"} else [rest]
    return field if not rest or {"type": "null"} in forms else {"anyOf": [*forms, {"type": "null"}], **notes}


def build_spec(version: str, *, prefix: str = "", open_paths: Collection[str] | None = None) -> Json:
    """`open_paths` are those that need no key, on a server that has keys."""
    shapes = [Error, AnthropicError, *(shape for one in OPERATIONS for shape in (*one.bodies, one.reply, one.event))]
    found, definitions = models_json_schema(
        [(shape, "validation") for shape in dict.fromkeys(shapes) if shape],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsChecked,
    )
    references, paths = {shape: reference for (shape, _), reference in found.items()}, {}
    for operation in OPERATIONS:
        needs_key = open_paths is not None and operation.path not in open_paths
        described = _describe(operation, references, needs_key=needs_key)
        paths[operation.path] = {operation.method: described}
        if operation.alias:
            paths[operation.alias] = {operation.method: described | {"operationId": f"{operation.id}_without_v1"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lockstep", "version": version, "description": _DESCRIPTION},
        "servers": [{"url": prefix or "/"}],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": {} if open_paths is None else _KEYS},
    }


def _describe(operation: Operation, references: _References, *, needs_key: bool) -> Json:
    content = (
        _as_json(references[operation.reply]) if operation.reply else {"text/plain": {"schema": {"type": "string"}}}
    )
    if operation.event:
        # OpenAPI 3.1 has no way to describe each event of a stream.
        content["text/event-stream"] = {"x-event-schema": references[operation.event]}
    error = _as_json(references[AnthropicError if is_anthropic_route(operation.path) else Error])
    statuses = sorted((*operation.errors, 401) if needs_key else operation.errors)
    described: Json = {
        "operationId": operation.id,
        "summary": operation.summary,
        "security": [{name: []} for name in _KEYS] if needs_key else [],
        "responses": {"200": {"description": "The reply.", "content": content}}
        | {str(status): {"description": ERRORS[status], "content": error} for status in statuses},
    }
    if forms := [references[body] for body in operation.bodies]:
        described["requestBody"] = {"required": True, "content": _as_json({"anyOf": forms} if forms[1:] else forms[0])}
    if "{name}" in operation.path:
        described["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    return described


def _as_json(schema: JsonSchemaValue) -> Json:
    return {"application/json": {"schema": schema}}
