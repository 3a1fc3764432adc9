import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.cluster.ingress.errors import ApiError
from lockstep.cluster.ingress.http.model_routes import MAX_TOKENIZED_BYTES
from lockstep.cluster.ingress.inputs.overflow import encode_within
from lockstep.cluster.text.tokenizer import Tokenizer
from tests.ingress.serving import CHAT, COMPLETIONS, HELLO


def test_a_prompt_has_the_tokens_that_a_completion_gives_it(pieces):
    tokens = pieces.request_for(COMPLETIONS, prompt="Hello").tokens
    expected = {"count": len(tokens), "max_model_len": 64, "tokens": tokens, "token_strs": None}
    assert pieces.reply("/tokenize", prompt="Hello") == expected
    assert pieces.reply("/tokenize", prompt="Hello", add_special_tokens=False)["tokens"] == tokens[1:]


def test_messages_have_the_tokens_that_a_chat_gives_them(smol):
    smol.source.max_model_len = 1024
    asking = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "max_tokens": 1}
    assert smol.reply("/tokenize", **asking)["tokens"] == smol.request_for(CHAT, **asking).tokens


def test_text_longer_than_the_context_comes_back_whole(smol):
    text = "<|im_start|> naïve 🦀" * 30
    reply = smol.reply("/tokenize", prompt=text, return_token_strs=True)
    assert reply["count"] > reply["max_model_len"] and reply["token_strs"][:2] == ["<|im_start|>", "ĠnaÃ¯ve"]
    assert smol.reply("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert smol.reply("/tokenize", prompt="")["count"] == 0


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400),
        ("/tokenize", {"prompt": "a", "model": "pear"}, 404),
        ("/detokenize", {"tokens": [-1]}, 400),
        ("/detokenize", {"tokens": [2**64]}, 400),
    ],
)
def test_bad_input_is_refused(pieces, path, body, status):
    assert pieces.post(path, **body).status_code == status


def test_text_that_no_context_bounds_has_a_lower_limit(pieces):
    response = pieces.post("/tokenize", prompt="a" * MAX_TOKENIZED_BYTES)
    assert response.status_code == 413 and str(MAX_TOKENIZED_BYTES) in response.json()["error"]["message"]


def test_a_text_of_too_many_tokens_is_refused_before_most_of_it_is_read():
    seen = []

    def encode(text):
        seen.append(len(text))
        return [0] * (len(text) // 4 + 2)  # A cut adds some.

    with pytest.raises(ApiError, match="more than 50000 tokens"):
        encode_within("a" * 10**6, encode, 50_000, "prompt")
    assert sum(seen) < 300_000
    assert len(encode_within("a" * 400_000, encode, 100_002, "prompt")) == 100_002


def test_others_are_served_while_a_huge_prompt_is_tokenized(pieces, monkeypatch):
    began, may_end, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_if_huge(tokenizer, text, **options):
        if len(text) > 1000:
            began.set()
            assert may_end.wait(30)
        return encode(tokenizer, text[:1000], **options)

    monkeypatch.setattr(Tokenizer, "encode", slow_if_huge)
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(pieces.reply, "/tokenize", prompt="a" * 2**19)
        assert began.wait(30)
        assert pieces.reply(COMPLETIONS, prompt="Hello")["usage"]["completion_tokens"] == 16
        may_end.set()
        assert huge.result()["count"]
