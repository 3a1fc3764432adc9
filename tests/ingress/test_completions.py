import json

import pytest

from tests.ingress.serving import COMPLETIONS


def texts(chunks):
    return [chunk["choices"][0]["text"] for chunk in chunks]


def test_the_openai_client_gets_text_and_usage(smol):
    smol.will_say(" Paris, of course")
    smol.source.cached_tokens = 2
    reply = smol.client.completions.create(model="alias", prompt="The capital is")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" Paris, of course", "stop")
    assert (reply.model, reply.object) == ("model", "text_completion")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 5, 8)
    assert usage.prompt_tokens_details.cached_tokens == 2


def test_the_openai_client_streams_past_the_end_token_without_logprobs(gpt2):
    gpt2.source.scripts = [gpt2.encode("one<|endoftext|> two")]
    options = {"model": "model", "prompt": "Hi", "max_tokens": 3, "stream": True}
    chunks = gpt2.client.completions.create(**options, extra_body={"ignore_eos": True})
    assert [(c.choices[0].text, c.choices[0].finish_reason) for c in chunks] == [
        ("one", None),
        (" two", "length"),
    ]


def test_unicodes_other_line_breaks_do_not_cut_an_event(gpt2):
    gpt2.will_say(text := "a\x85b\u2028c\u2029é")
    lines = gpt2.post(COMPLETIONS, prompt="Hi", stream=True).text.splitlines()
    assert "".join(texts(json.loads(line[6:]) for line in lines if line.startswith("data: {"))) == text


def test_choices_are_numbered_by_prompt_and_each_prompt_is_counted_once(gpt2):
    gpt2.will_say("a", "b", "c", "d")
    gpt2.source.cached_tokens = 1
    reply = gpt2.reply(COMPLETIONS, prompt=[[1, 2], [3, 4, 5]], n=2, seed=7, cache_salt="team")
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate("abcd"))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]) == (
        5,
        {"cached_tokens": 2},
    )
    sent = gpt2.source.requests
    assert [(one.prompt_len, one.sampling.choice) for one in sent] == [(2, 0), (2, 1), (3, 0), (3, 1)]
    assert {(one.sampling.seed, one.cache_salt) for one in sent} == {(7, "team")}
    assert len({one.id for one in sent}) == 4


def test_tokens_that_are_waiting_share_a_chunk(gpt2):
    gpt2.will_say("one two three four")
    gpt2.source.outputs_per_read = 3
    assert texts(gpt2.chunks(COMPLETIONS, prompt="Hi")) == ["one two three", " four"]


def test_usage_is_one_last_chunk_and_only_if_asked_for(gpt2):
    *chunks, last = gpt2.chunks(COMPLETIONS, prompt="Hi", stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 16)
    assert all(chunk["usage"] is None for chunk in chunks)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in gpt2.chunks(COMPLETIONS, prompt="Hi"))


def test_usage_can_run_with_every_chunk(gpt2):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = gpt2.chunks(COMPLETIONS, prompt="Hi", max_tokens=3, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.parametrize("tokens_per_output", [1, 5])
def test_nothing_from_a_stop_string_on_is_sent_or_counted(gpt2, tokens_per_output):
    gpt2.will_say("one two three four five six seven")
    gpt2.source.tokens_per_output = [tokens_per_output]
    options = {"stop": "wo three fo", "stream_options": {"include_usage": True}}
    *chunks, last = gpt2.chunks(COMPLETIONS, prompt="Hi", **options)
    assert "".join(texts(chunks)) == "one t"
    assert chunks[-1]["choices"][0]["stop_reason"] == "wo three fo"
    assert last["usage"]["completion_tokens"] == 4


def test_a_stop_string_frees_its_sequence_while_the_others_run(gpt2):
    gpt2.will_say("one two three", "a b c d e f")
    gpt2.source.outputs_per_read = 3
    reply = gpt2.reply(COMPLETIONS, prompt="Hi", n=2, stop=["one"])
    assert [choice["text"] for choice in reply["choices"]] == ["", "a b c d e f"]
    assert gpt2.source.streams[0].cancelled == [gpt2.source.requests[0].id]


def test_held_text_is_sent_once_it_cannot_be_a_stop_string(gpt2):
    gpt2.will_say("one two three four")
    assert texts(gpt2.chunks(COMPLETIONS, prompt="Hi", stop="two three!")) == [
        "one",
        " ",
        "two three four",
        "",
    ]
    assert texts(gpt2.chunks(COMPLETIONS, prompt="Hi", stop="two three!", max_tokens=3))[-1] == "two three"


def test_what_stopped_a_choice_is_in_its_text_only_on_request(gpt2):
    gpt2.will_say("one two three")

    def text(**options):
        return gpt2.reply(COMPLETIONS, prompt="Hi", **options)["choices"][0]["text"]

    assert text(stop="tw", include_stop_str_in_output=True) == "one tw"
    assert text(stop_token_ids=gpt2.encode(" two"), ignore_eos=True) == "one"
    assert text(stop_token_ids=gpt2.encode(" two"), include_stop_str_in_output=True) == "one two"


def test_special_tokens_show_only_on_request(smol):
    smol.will_say("a<|im_start|>b")
    assert smol.reply(COMPLETIONS, prompt="Hi")["choices"][0]["text"] == "ab"
    assert smol.reply(COMPLETIONS, prompt="Hi", skip_special_tokens=False)["choices"][0]["text"] == "a<|im_start|>b"


@pytest.mark.parametrize("key", ["gpt2", "pieces"])
def test_a_character_split_over_tokens_is_sent_whole(servers, key):
    served = servers(key)
    served.will_say("a🎉語")
    assert len(served.source.scripts[0]) > 4
    assert [text.strip() for text in texts(served.chunks(COMPLETIONS, prompt="Hi"))] == ["a", "🎉", "語", ""]


def test_a_character_cut_by_max_tokens_is_a_replacement_character(gpt2):
    gpt2.will_say("a🎉")
    assert texts(gpt2.chunks(COMPLETIONS, prompt="Hi", max_tokens=2)) == ["a", "\ufffd"]


def test_a_stray_byte_spoils_nothing_that_was_sent(pieces):
    pieces.source.scripts = [[3 + byte for byte in "é".encode() + b"\xff"] + pieces.encode("world again")]
    assert texts(pieces.chunks(COMPLETIONS, prompt="Hello", max_tokens=5)) == [
        "",
        "é",
        "\ufffd world",
        " again",
    ]


@pytest.mark.parametrize("prompt", ["Hello", "Hello</s>", "Hello\ufffd", ""])
def test_prompt_and_completion_join_as_their_ids_decode_together(pieces, prompt):
    pieces.will_say("world again")
    choice = pieces.reply(COMPLETIONS, prompt=prompt, return_token_ids=True)["choices"][0]
    decode = pieces.tokenizer.pipeline.decode
    prompt_ids = choice["prompt_token_ids"]
    assert decode(prompt_ids) + choice["text"] == decode(prompt_ids + choice["token_ids"])


def test_the_tokenizer_adds_its_bos_unless_told_not_to(pieces):
    hello = pieces.encode("Hello")
    assert pieces.request_for(COMPLETIONS, prompt="Hello").tokens == [1, *hello]
    assert pieces.request_for(COMPLETIONS, prompt="Hello", add_special_tokens=False).tokens == hello


def test_echo_scores_the_prompt_and_the_completion(gpt2):
    gpt2.will_say(" three four")
    reply = gpt2.client.completions.create(model="model", prompt="one two", max_tokens=2, echo=True, logprobs=1)
    assert reply.choices[0].text == "one two three four"
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens == ["one", " two", " three", " four"]
    assert logprobs.token_logprobs == [None, -0.25, -0.5, -0.75]
    assert logprobs.text_offset == [0, 3, 7, 13]
    assert logprobs.top_logprobs[:2] == [None, {"bytes:\\xa7": 0, " two": -0.25}]


def test_echo_repeats_the_special_tokens_that_the_text_spells_and_no_others(pieces):
    choice = pieces.reply(COMPLETIONS, prompt="Hello</s> world", max_tokens=0, echo=True, logprobs=0)["choices"][0]
    assert choice["text"] == "Hello</s> world"
    assert choice["logprobs"]["tokens"] == ["<s>", " Hello", "</s>", " world"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 5, 9]


def test_a_prompt_that_fills_the_context_can_be_scored(gpt2):
    prompt = list(range(64))
    options = {"max_tokens": 0, "echo": True, "logprobs": 0, "return_tokens_as_token_ids": True}
    reply = gpt2.reply(COMPLETIONS, prompt=prompt, **options)
    assert reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{token}" for token in prompt]
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"prompt": "one two", "echo": True}, "one two"),
        ({"prompt": "one", "echo": True, "logprobs": 1}, "one"),
        ({"prompt": "one two", "logprobs": 1}, ""),
    ],
)
def test_with_nothing_to_score_or_generate_the_engine_is_not_asked(gpt2, options, text):
    assert gpt2.reply(COMPLETIONS, max_tokens=0, **options)["choices"][0]["text"] == text
    assert texts(gpt2.chunks(COMPLETIONS, max_tokens=0, **options)) == [text]
    assert gpt2.source.streams == []


def test_the_priority_reaches_the_engine(pieces):
    assert pieces.request_for(COMPLETIONS, prompt="a", max_tokens=1, priority=-3).priority == -3
