"""The public names of a release, as a user meets them. Release 0.1.0 gave `0.1.0/names.json` through these too."""

import contextlib
import io
import json
import re

import httpx
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

COMMANDS = ("serve", "batch", "plan", "status", "chat")
SERVER_FLAGS = ["--served-model-name", "m", "--device", "cpu", "--backend", "reference", "--dtype", "float32"]

_TURN = [{"role": "user", "content": "Hi"}]
_COMPLETION = {"prompt": "Hi", "max_tokens": 2, "temperature": 0, "logprobs": 1}
_CHAT = {"messages": _TURN, "max_tokens": 2, "temperature": 0}
_REQUESTS = {
    "POST /v1/completions": _COMPLETION,
    "POST /completions": _COMPLETION,
    "POST /v1/chat/completions": _CHAT,
    "POST /chat/completions": _CHAT,
    "POST /v1/responses": {"input": "Hi", "max_output_tokens": 16, "temperature": 0},
    "POST /v1/messages": _CHAT,
    "POST /v1/messages/count_tokens": {"messages": _TURN},
    "POST /tokenize": {"prompt": "Hi", "return_token_strs": True},
    "POST /detokenize": {"tokens": [7]},
    **{f"GET {path}": None for path in ("/v1/models", "/v1/models/m", "/cluster", "/version")},
}
_PAGES = ("/health", "/ready", "/metrics", "/openapi.json", "/docs", "/", "/stats")
"""Only their presence is promised."""
_KEYED_BY_TOKEN = "top_logprobs"


def key_paths(value, path=""):
    """Return every key in a JSON value, as in `.choices.text`."""
    if isinstance(value, list):
        return {found for each in value for found in key_paths(each, path)}
    if not isinstance(value, dict) or path.endswith(_KEYED_BY_TOKEN):
        return set()
    return {found for key, each in value.items() for found in {f"{path}.{key}", *key_paths(each, f"{path}.{key}")}}


def printed(main, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(list(map(str, arguments)))
    return output.getvalue()


def flags_in(help_text):
    options = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return {flag for line in options for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", line)}


def command_names(main, model):
    found = {f"lockstep {command}": flags_in(printed(main, command, "--help")) for command in COMMANDS}
    plan = printed(main, "plan", model, "--gpu-memory", "24GiB", "--json")
    return found | {"plan --json": key_paths(json.loads(plan))}


async def http_names(app):
    """Return the keys of each route's reply, the pages that answer, and each metric with its labels."""
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        found = {}
        for route, body in _REQUESTS.items():
            reply = await client.request(*route.split(), json=body and body | {"model": "m"})
            found[route] = key_paths(reply.raise_for_status().json())
        pages = {path for path in _PAGES if (await client.get(path)).status_code == 200}
        families = list(text_string_to_metric_families((await client.get("/metrics")).text))
    metrics = {f"{each.type} {each.name}" for each in families}
    labels = {f"{each.name} {label}" for each in families for sample in each.samples for label in sample.labels}
    return found | {"pages": pages, "metrics": metrics, "metric labels": labels}


def grpc_names(stubs):
    """Return what a client that was built from the `.proto` relies on, on the wire."""
    file = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
    methods = {
        f"{file.package}.{service.name}/{each.name} {each.input_type} {each.output_type} {each.server_streaming}"
        for service in file.service
        for each in service.method
    }
    fields = {
        f"{message.name}.{each.name} number={each.number} label={each.label} type={each.type_name or each.type}"
        for message in file.message_type
        for each in message.field
    }
    return {"gRPC methods": methods, "gRPC fields": fields}
