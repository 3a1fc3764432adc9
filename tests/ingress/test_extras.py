"""vLLM's additions to OpenAI's fields."""

import pytest

from tests.ingress.serving import CHAT, COMPLETIONS, HELLO


def test_end_tokens_and_stop_strings_wait_for_min_tokens(smol):
    smol.will_say("one. two. three.")
    choice = smol.reply(COMPLETIONS, prompt="Hi", min_tokens=2, stop=".", stop_token_ids=[9])["choices"][0]
    assert (choice["text"], choice["stop_reason"]) == ("one. two", ".")
    sampling = smol.source.requests[0].sampling
    assert (sampling.min_tokens, sampling.end_tokens) == (2, [2, 9])


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_have_their_own_count_of_alternatives(smol, max_tokens):
    asked = {"prompt": [300, 100, 301], "max_tokens": max_tokens, "prompt_logprobs": 2}
    assert smol.reply(COMPLETIONS, **asked)["choices"][0]["logprobs"] is None
    choice = smol.reply(COMPLETIONS, **asked, logprobs=0)["choices"][0]
    first, second, third = choice["prompt_logprobs"]
    assert first is None
    assert {token: one["rank"] for token, one in second.items()} == {"100": 1, "101": 2}
    assert third["301"] == {"logprob": -0.5, "rank": None, "decoded_token": smol.tokenizer.spell(301)[0]}
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1] * max_tokens


def test_a_chat_reports_prompt_logprobs_once(smol):
    reply = smol.reply(CHAT, messages=HELLO, n=2, max_tokens=1, prompt_logprobs=0, logprobs=True, top_logprobs=3)
    assert [[*one] for one in reply["prompt_logprobs"][1:]] == [
        [str(one)] for one in smol.source.requests[0].tokens[1:]
    ]
    assert [len(one["top_logprobs"]) for one in reply["choices"][1]["logprobs"]["content"]] == [3]


def test_a_chat_echoes_the_message_that_it_continues(smol):
    smol.will_say(" there")
    asked = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], "continue_final_message": True, "echo": True}
    assert smol.reply(CHAT, **asked)["choices"][0]["message"]["content"] == "Hi there"
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in smol.chunks(CHAT, **asked)) == "Hi there"


def test_a_prompt_can_be_cut_to_its_last_tokens(smol):
    assert smol.request_for(COMPLETIONS, prompt=[*range(100)], truncate_prompt_tokens=3).tokens == [97, 98, 99]
    text = "far too long " * 10_000 + "the end"
    reply = smol.reply(COMPLETIONS, prompt=text, truncate_prompt_tokens=-1, max_tokens=62, echo=True)
    assert smol.source.requests[-1].tokens == smol.encode(" the end")
    assert reply["choices"][0]["text"].startswith(" the end")
