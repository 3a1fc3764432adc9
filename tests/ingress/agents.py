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
LONG_CITY = "Llan" * 80
CALL_THEN_TEXT = f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{LONG_CITY}"}}}}\n</tool_call>So.'
"""Its arguments are too long to be held back."""


class Place(BaseModel):
    city: str


@contextlib.contextmanager
def serve_agent(folder):
    with serve(folder, reasoning_parser="qwen3") as served:
        yield served


def end_call_with_text(served):
    """Script a call whose last piece comes in one output with the text after it."""
    served.will_say(CALL_THEN_TEXT)
    served.source.tokens_per_output = [len(served.encode(CALL_THEN_TEXT.partition('"}}')[0])), 100]


def afresh(served):
    served.source.reset()
    served.source.max_model_len = 2048
    served.will_say("Hello there")
    return served
