"""The ingress never imports transformers, and must still agree with it."""

import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from lockstep.cluster.ingress.inputs.chat_template import ChatTemplate
from lockstep.cluster.text.detokenizer import Detokenizer
from lockstep.cluster.text.loading import load_tokenizer
from tests import oracle

TEXTS = [
    "Hello world",
    "  two  spaces\n\n\tand 12345 digits ",
    "it's é 語 🎉",
    "a<|endoftext|> b</s> c<s>",
    "",
]
CONVERSATION = [{"role": "user", "content": "Hello é"}, {"role": "assistant", "content": "Hello again "}]
DIALECT = """
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {{ {"z": "<é>", "a": seen.count} | tojson(indent=1) }} {{ strftime_now("%%") }} {{ tools is none }}
    {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
"""


@pytest.mark.parametrize("key", [oracle.SMOLLM, "smol", "gpt2", "pieces"])
def test_text_is_tokenized_as_by_transformers(folders, key):
    folder = folders.get(key) or oracle.model_folder(key)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        for add in (False, True):
            assert ours.encode(text, add_special_tokens=add) == theirs.encode(text, add_special_tokens=add)


@pytest.mark.parametrize(
    ("key", "source"), [(oracle.SMOLLM, None), ("smol", None), ("pieces", None), ("pieces", DIALECT)]
)
def test_chats_are_tokenized_as_by_transformers(folders, key, source):
    folder = folders.get(key) or oracle.model_folder(key)
    tokenizer, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ours = ChatTemplate(source or tokenizer.chat_template, tokenizer)
    for add, resume in [(True, False), (False, False), (False, True)]:
        options = {"add_generation_prompt": add, "continue_final_message": resume}
        expected = theirs.apply_chat_template(CONVERSATION, chat_template=source, **options)["input_ids"]
        assert ours.encode(ours.render(CONVERSATION, {}, **options), add_special_tokens=False) == expected


def test_a_second_start_imports_no_transformers_and_starts_no_process(folders):
    load_tokenizer(folders["pieces"])
    program = f"""
import pathlib, subprocess, sys
import lockstep.cluster.ingress.http.app
from lockstep.cluster.text.loading import load_tokenizer
subprocess.run = None
load_tokenizer(pathlib.Path({str(folders["pieces"])!r}))
assert not {{"ray", "torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_edited_tokenizer_is_loaded_afresh_even_if_it_cannot_be_cached(folders, tmp_path, monkeypatch):
    folder = shutil.copytree(folders["pieces"], tmp_path / "edited")
    load_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("edited")
    monkeypatch.setattr("pathlib.Path.mkdir", read_only)
    assert load_tokenizer(folder).chat_template == "edited"


def read_only(*_, **__):
    raise PermissionError("read-only file system")


def test_a_folder_with_no_tokenizer_is_named(tmp_path):
    with pytest.raises(ValueError, match=f"{tmp_path}.*--tokenizer"):
        load_tokenizer(tmp_path)


def test_bytes_that_never_form_a_character_do_not_pile_up(folders):
    detokenizer = Detokenizer(load_tokenizer(folders["pieces"]), follows_text=False, skip_special_tokens=True)
    sent = "".join(detokenizer.push(3 + 0xFF) for _ in range(200))
    assert len(sent) > 100
    assert sent + detokenizer.flush() == "\ufffd" * 200
