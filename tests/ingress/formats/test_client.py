"""Tools, schemas and reasoning as the openai client meets them."""

import asyncio
import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.ingress.dialects import TOOLS, calls_in
from tests.ingress.serving import CHAT, HELLO, serve
from tests.ingress.test_stream_equivalence import join

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø 🎉"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time"}\n</tool_call>'
CALLS = [("weather", {"city": "Tromsø 🎉"}), ("time", {})]


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def running(folders):
    with serve(folders["smol"], reasoning_parser="qwen3") as served:
        yield served


@pytest.fixture
def served(running):
    running.source.reset()
    running.source.max_model_len = 1024
    return running


def test_a_tool_makes_the_round_trip(served):
    served.will_say(f"{WEATHER}\n{TIME}")
    choice = served.client.chat.completions.create(model="model", messages=HELLO, tools=TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert calls_in(choice.message.model_dump()) == CALLS
    assert served.source.requests[0].grammar is None

    served.will_say("It rains")
    results = [{"role": "tool", "tool_call_id": call.id, "content": call.id} for call in choice.message.tool_calls]
    assert len({result["content"] for result in results}) == 2
    messages = [*HELLO, choice.message, *results]
    choice = served.client.chat.completions.create(model="model", messages=messages, tools=TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "It rains", None)
    prompt = served.tokenizer.pipeline.decode(served.source.requests[1].tokens)
    assert all(text in prompt for text in [WEATHER, "The forecast", *(result["content"] for result in results)])


def test_the_stream_helper_parses_forced_calls_from_many_deltas(served):
    served.will_say(WEATHER)
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    with served.client.chat.completions.stream(
        model="model", messages=HELLO, tools=tools, tool_choice="required"
    ) as stream:
        pieces = [one.arguments_delta for one in stream if one.type == "tool_calls.function.arguments.delta"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 3
    assert call.function.parsed_arguments == Place(city="Tromsø 🎉")
    assert served.source.requests[0].grammar


def test_both_clients_parse_a_model_that_follows_reasoning(served):
    served.will_say('<think>\nIn Norway\n</think>\n\n{"city": "Oslo"}')
    asked = {"model": "model", "messages": HELLO, "response_format": Place}

    async def ask():
        async with openai.AsyncOpenAI(base_url=served.client.base_url, api_key="unused") as client:
            async with client.chat.completions.stream(**asked) as stream:
                streamed = await stream.get_final_completion()
            return [streamed, await client.chat.completions.parse(**asked)]

    whole = served.client.chat.completions.parse(**asked)
    for reply in [whole, *asyncio.run(ask())]:
        message = reply.choices[0].message
        assert message.parsed == Place(city="Oslo")
        assert message.reasoning == message.reasoning_content == "In Norway"
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens - 5
    assert "reasoning" not in served.reply(CHAT, messages=HELLO, include_reasoning=False)["choices"][0]["message"]


def test_each_choice_finishes_once_and_validates_however_it_ends(served):
    served.will_say(WEATHER, "Hi", "Hi STOP", WEATHER.replace("🎉", "🎉" * 30), f"{TIME} STOP")
    fields = {"messages": HELLO, "tools": TOOLS, "n": 5, "stop": "STOP", "max_tokens": 50}
    expected = ["tool_calls", "stop", "stop", "length", "tool_calls"]
    reply = ChatCompletion.model_validate(served.reply(CHAT, **fields), strict=True)
    assert [choice.finish_reason for choice in reply.choices] == expected
    chunks = served.chunks(CHAT, **fields)
    assert all("finish_reason" in chunk["choices"][0] for chunk in chunks)
    choices = [ChatCompletionChunk.model_validate(chunk, strict=True).choices[0] for chunk in chunks]
    assert sorted((one.index, one.finish_reason) for one in choices if one.finish_reason) == list(enumerate(expected))


def test_with_no_tool_to_choose_a_call_is_text(served):
    served.will_say(TIME)
    message = served.reply(CHAT, messages=HELLO, tools=TOOLS, tool_choice="none")["choices"][0]["message"]
    assert message == {"role": "assistant", "content": TIME}


def test_the_end_of_a_call_is_sent_before_the_text_that_follows_it(served):
    served.will_say(f"{WEATHER} Done")
    served.source.tokens_per_output = [len(served.encode(WEATHER.partition("ø")[0])), 100]
    deltas = [
        one["choices"][0]["delta"] for one in served.chunks(CHAT, messages=HELLO, tools=TOOLS, tool_choice=TOOLS[0])
    ]
    assert [(one.get("content"), "tool_calls" in one) for one in deltas] == [
        (None, True),
        (None, True),
        ("Done", False),
    ]


LONG = WEATHER.replace("🎉", json.dumps("x y" * 90)[1:-1])
FRAGMENTS = st.sampled_from([WEATHER, TIME, LONG, WEATHER[:50], "<think>", "</think>", "<tool", "Hi", " ", "\n", "語"])


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(st.lists(FRAGMENTS, max_size=5).map("".join), min_size=1, max_size=2),
    fields=st.fixed_dictionaries(
        {"max_tokens": st.integers(0, 40) | st.just(300), "stop": st.sampled_from([[], "語", "🎉", "</tool_call>"])}
        | {"tool_choice": st.sampled_from(["auto", "required"]), "logprobs": st.booleans()}
    ),
    tokens_per_output=st.lists(st.integers(1, 30), min_size=1, max_size=3),
)
def test_the_joined_stream_equals_the_reply(running, texts, fields, tokens_per_output):
    running.source.max_model_len = 1024
    running.will_say(*texts)
    fields |= {"messages": HELLO, "tools": TOOLS, "n": len(texts)}
    running.source.tokens_per_output = [1000]
    choices = running.reply(CHAT, **fields)["choices"]

    running.source.tokens_per_output = tokens_per_output
    joined, calls = [{} for _ in texts], [{} for _ in texts]
    for chunk in running.chunks(CHAT, **fields):
        (choice,) = chunk["choices"]
        for call in choice["delta"].pop("tool_calls", []):
            join(calls[choice["index"]].setdefault(call.pop("index"), {}), call)
        join(joined[choice["index"]], choice)
    for choice, streamed in zip(choices, calls, strict=True):
        whole = choice["message"].pop("tool_calls", [])
        assert [call | {"id": len(call["id"])} for call in streamed.values()] == [call | {"id": 29} for call in whole]
    assert joined == choices
