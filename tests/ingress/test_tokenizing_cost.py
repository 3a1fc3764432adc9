"""The tokenizer's time and memory go by the character, so these count the characters that it is given."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.cluster.ingress.inputs.prompter import Prompter
from lockstep.cluster.text.tokenizer import Tokenizer
from tests.ingress.serving import COMPLETIONS, MESSAGES, serve, wait_until

COUNT = f"{MESSAGES}/count_tokens"


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def refusal(response):
    assert response.status_code == 400, response.text[:200]
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def running(folders):
    with serve(folders["gpt2"], chat_template="{% for one in messages %}{{ one.content }}{% endfor %}") as served:
        yield served


@pytest.fixture
def served(running):
    running.source.reset()
    return running


@pytest.fixture
def tokenized(served, monkeypatch):
    """The length of each text that the tokenizer gets."""
    lengths, encode = [], Tokenizer.encode

    def record(tokenizer, text, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", record)
    return lengths


def test_five_megabytes_are_refused_neither_rendered_nor_tokenized(served, tokenized, monkeypatch):
    monkeypatch.setattr(Prompter, "render", None)
    text = "word " * 1_000_000
    for path, body in [("/tokenize", {"prompt": text}), ("/tokenize", said(text)), (COUNT, said(text))]:
        message = refusal(served.post(path, return_token_strs=True, **body))
        assert "5000000 characters, and this route takes at most 131072 tokens and 1048576 characters" in message
    assert tokenized == []


def test_a_shorter_text_of_too_many_tokens_is_read_only_in_part(served, tokenized):
    assert "more than 131072 tokens" in refusal(served.post("/tokenize", prompt="a " * 500_000))
    assert max(tokenized) <= 2**16 and sum(tokenized) < 400_000


def test_a_prompt_of_many_short_contexts_is_counted(served):
    assert served.reply("/tokenize", prompt=" word" * 20_000)["count"] == 20_000
    assert served.reply(COUNT, **said(" word" * 20_000)) == {"input_tokens": 20_000}


def test_a_prompt_of_twice_a_long_context_is_counted_and_spelt_again(served):
    served.source.max_model_len = 70_000
    tokens = served.reply("/tokenize", **said(" a" * 140_000))["tokens"]
    assert served.reply(COUNT, **said(" a" * 140_000)) == {"input_tokens": 140_000}
    assert served.reply("/detokenize", tokens=tokens) == {"prompt": " a" * 140_000}
    assert "at most 140000 tokens" in refusal(served.post("/tokenize", prompt=" a" * 140_001))
    assert "140001 tokens" in refusal(served.post("/detokenize", tokens=[*tokens, 5]))


def test_a_few_ids_cannot_spell_megabytes(served):
    (dashes,) = served.encode("-" * 64)
    assert "6400000 characters" in refusal(served.post("/detokenize", tokens=[dashes] * 100_000))


def test_megabytes_of_long_tokens_are_not_tokenized_for_a_completion(served, tokenized):
    served.source.max_model_len = 2**16
    assert "2000000 characters" in refusal(served.post(COMPLETIONS, prompt="-" * 2_000_000))
    assert tokenized == []


def test_truncating_many_prompts_reads_only_their_ends(served, tokenized):
    served.reply(COMPLETIONS, prompt=["word " * 12_000 + "the end"] * 128, truncate_prompt_tokens=2, max_tokens=1)
    assert sum(tokenized) <= 2**20
    assert served.source.requests[-1].tokens == served.encode(" the end")


def test_truncating_gives_up_on_megabytes_of_long_tokens(served, tokenized):
    served.source.max_model_len = 2**16
    response = served.post(COMPLETIONS, prompt="-" * 2_000_000, truncate_prompt_tokens=-1, max_tokens=1)
    assert "1048576 characters or more" in refusal(response)
    assert max(tokenized) == 2**20


def test_long_texts_are_tokenized_two_at_a_time_and_short_ones_pass_them(served, monkeypatch):
    held, may_end, encode = [], threading.Event(), Tokenizer.encode

    def hold_if_long(tokenizer, text, **options):
        if len(text) > 1000:
            held.append(text)
            assert may_end.wait(30)
        return encode(tokenizer, text[:1000], **options)

    monkeypatch.setattr(Tokenizer, "encode", hold_if_long)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(served.reply, "/tokenize", prompt="a" * 60_000) for _ in range(4)]
        try:
            wait_until(lambda: len(held) >= 2)
            for _ in range(20):
                served.reply(COMPLETIONS, prompt="Hello")
            assert len(held) == 2
        finally:
            may_end.set()
        assert all(reply.result()["count"] for reply in replies)
