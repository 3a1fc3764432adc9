"""However tokens are batched, the joined stream is the unstreamed reply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ingress.serving import CHAT, COMPLETIONS

FRAGMENTS = st.sampled_from(["a", " a", "Hello", " world", " ", "\n", "é", "語", "🎉", "\ufffd", "</s>", "<|im_end|>"])
TEXTS = st.lists(FRAGMENTS, min_size=1, max_size=3).map("".join)
# Both vocabularies have lone bytes among their first ids.
SCRIPTS = st.lists(st.lists(FRAGMENTS | st.integers(0, 258), max_size=12), min_size=1, max_size=3)
OPTIONS = st.fixed_dictionaries(
    {"max_tokens": st.integers(0, 20), "n": st.integers(1, 3), "stop": st.lists(TEXTS, max_size=2)}
    | dict.fromkeys(
        ["ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "return_token_ids"], st.booleans()
    )
)
COMPLETION = st.fixed_dictionaries(
    {"prompt": st.lists(TEXTS, min_size=1, max_size=2) | st.lists(st.integers(0, 258), min_size=1, max_size=4)}
    | {"echo": st.booleans(), "logprobs": st.none() | st.integers(0, 2)}
)
CONVERSATION = st.fixed_dictionaries(
    {"messages": TEXTS.map(lambda text: [{"role": "user", "content": text}]), "logprobs": st.booleans()}
)


def join(whole, part):
    """Add a chunk's choice to the choice so far. A role or prompt sent twice would show up doubled."""
    for name, value in part.items():
        name = "message" if name == "delta" else name
        if isinstance(value, dict):
            join(whole.setdefault(name, {}), value)
        elif isinstance(value, (str, list)) and whole.get(name):
            whole[name] += value
        else:
            whole[name] = value


@pytest.mark.parametrize("key", ["smol", "pieces"])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    scripts=SCRIPTS,
    options=OPTIONS,
    fields=COMPLETION | CONVERSATION,
    tokens_per_output=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    outputs_per_read=st.integers(1, 4),
)
def test_the_joined_stream_equals_the_reply(
    servers, key, scripts, options, fields, tokens_per_output, outputs_per_read
):
    served, path = servers(key), CHAT if "messages" in fields else COMPLETIONS
    source = served.source
    source.max_model_len = 256
    source.scripts = [
        [token for item in script for token in (served.encode(item) if isinstance(item, str) else [item])] + [300] * 20
        for script in scripts
    ]
    source.tokens_per_output = [100]
    reply = served.reply(path, **options, **fields)

    source.tokens_per_output, source.outputs_per_read = tokens_per_output, outputs_per_read
    *chunks, last = served.chunks(path, **options, **fields, stream_options={"include_usage": True})
    joined = [{} for _ in reply["choices"]]
    for chunk in chunks:
        (choice,) = chunk["choices"]
        assert not joined[choice["index"]].get("finish_reason"), "a chunk follows its choice's end"
        join(joined[choice["index"]], choice)

    assert joined == reply["choices"]
    assert last["usage"] == reply["usage"]
    assert all(choice["finish_reason"] for choice in joined)
    assert not any(stream.live for stream in source.streams)
