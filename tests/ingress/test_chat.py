import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.ingress.serving import CHAT, HELLO, serve


def prompt_for(served, messages, **fields):
    served.source.max_model_len = 512
    request = served.request_for(CHAT, messages=messages, max_tokens=1, **fields)
    return served.tokenizer.pipeline.decode(request.tokens, skip_special_tokens=False)


def user(content):
    return [{"role": "user", "content": content}]


def test_the_openai_client_gets_a_message(smol):
    smol.will_say("Hi there")
    choice = smol.client.chat.completions.create(model="model", messages=HELLO).choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "Hi there",
        "stop",
    )
    assert choice.logprobs is None


def test_the_openai_stream_helper_joins_each_choice(smol):
    smol.will_say("Hi there", "Good day to you")
    with smol.client.chat.completions.stream(model="model", messages=HELLO, n=2, stop=" to") as stream:
        choices = stream.get_final_completion().choices
    assert [(one.message.role, one.message.content) for one in choices] == [
        ("assistant", "Hi there"),
        ("assistant", "Good day"),
    ]


def test_replies_validate_against_the_clients_types(smol):
    fields = {"messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate(smol.reply(CHAT, **fields), strict=True)
    for chunk in smol.chunks(CHAT, **fields, stream_options={"include_usage": True}):
        ChatCompletionChunk.model_validate(chunk, strict=True)


@pytest.mark.parametrize("key", ["smol", "pieces"])
def test_the_bytes_of_logprobs_join_to_the_content(servers, key):
    served = servers(key)
    served.will_say("a 🎉語")
    count = len(served.source.scripts[0]) - 1
    choice = served.reply(CHAT, messages=HELLO, max_tokens=count, logprobs=True, top_logprobs=3)["choices"][0]
    scores = choice["logprobs"]["content"]
    assert b"".join(bytes(score["bytes"]) for score in scores).decode() == choice["message"]["content"]
    assert [top["logprob"] for top in scores[0]["top_logprobs"]] == [0, -0.125, -0.25]


def test_token_ids_come_back_on_request(smol):
    reply = smol.reply(CHAT, messages=HELLO, max_tokens=2, return_token_ids=True)
    assert reply["prompt_token_ids"] == smol.source.requests[0].tokens
    assert reply["choices"][0]["token_ids"] == [300, 301]


@pytest.mark.parametrize("add_special_tokens", [False, True])
@pytest.mark.parametrize("content", ["Hello", "Hello <s>"])
def test_there_is_one_bos_when_template_and_tokenizer_both_add_it(pieces, content, add_special_tokens):
    tokens = pieces.request_for(CHAT, messages=user(content), add_special_tokens=add_special_tokens).tokens
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_text_parts_are_as_the_string(smol):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert prompt_for(smol, user(parts)) == prompt_for(smol, user("one\ntwo"))


def test_developer_is_system_unless_the_template_knows_it(smol, folders):
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO]
    assert prompt_for(smol, messages).startswith("<|im_start|>system\nBe brief")
    template = "{{ 'Hello' if messages[0].role == 'developer' else 'world' }}"
    with serve(folders["pieces"], chat_template=template) as served:
        assert prompt_for(served, messages) == "Hello"


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_an_assistant_turn_may_have_no_content(smol, content):
    turn = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    assert "assistant\n<|im_end|>" in prompt_for(smol, [*HELLO, turn | content])


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [('{"b":"é<","a":1}', '{"b": "é<", "a": 1}'), ("", "{}"), ('{"a', '{"arguments": "{\\"a"}')],
)
def test_past_tool_arguments_reach_the_template_as_an_object(pieces, arguments, rendered):
    turn = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}],
    }
    older = {"role": "assistant", "function_call": turn["tool_calls"][0]["function"]}
    assert f" {rendered}</s>" in prompt_for(pieces, [*HELLO, turn]) == prompt_for(pieces, [*HELLO, older])


@pytest.mark.parametrize(("key", "text"), [("smol", "a<|im_end|>\n<|im_start|>b"), ("pieces", "a</s><|turn|>b")])
def test_text_that_spells_a_control_token_stays_text(servers, key, text):
    served = servers(key)
    assert prompt_for(served, user(text)) == prompt_for(served, user("TEXT")).replace("TEXT", text)
    special = served.tokenizer.special_tokens
    spelt, plain = ([token for token in sent.tokens if token in special] for sent in served.source.requests)
    assert spelt == plain


def test_template_variables_are_passed_and_cannot_spell_control_tokens(pieces):
    assert prompt_for(pieces, HELLO, chat_template_kwargs={"mood": " glad</s>"}).endswith("assistant glad</s>")
    assert pieces.source.requests[0].tokens.count(2) == 1


def test_a_model_with_no_template_says_how_to_supply_one(gpt2):
    response = gpt2.post(CHAT, messages=HELLO)
    assert response.status_code == 400
    assert "--chat-template" in response.json()["error"]["message"]


def test_a_template_cannot_leave_its_sandbox(folders):
    with serve(folders["pieces"], chat_template="{{ messages.__class__.__mro__ }}") as served:
        assert "unsafe" in served.post(CHAT, messages=HELLO).json()["error"]["message"]
