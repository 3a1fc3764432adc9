"""What the tests of the Responses and Messages APIs share: a model that reasons and calls tools, and its lines."""

import contextlib

from pydantic import BaseModel

from tests.ingress.serving import serve

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THINKS = "<think>They ask of two.</think>"
TWO_CALLS = (
    'Let me look.<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


class Place(BaseModel):
    city: str


@contextlib.contextmanager
def serve_agent(folder):
    with serve(folder, reasoning_parser="qwen3") as served:
        yield served


def afresh(served):
    served.source.reset()
    served.source.max_model_len = 2048
    served.will_say("Hello there")
    return served
