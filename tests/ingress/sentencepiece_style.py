"""A tiny checkpoint with Llama 2's kind of tokenizer: a marked space, byte fallback and an added BOS."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
    "<|turn|>{{ message.role }} {{ message.content | trim }}"
    "{% for call in message.tool_calls %} {{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{{ mood }}{% endif %}"
)


def write_checkpoint(folder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    words = ["▁Hello", "▁world", "▁again", "▁a"]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|turn|>", "<|beyond|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "LlamaTokenizer",
            "bos_token": "<s>",
            "eos_token": "</s>",
        },
        # The model lacks the tokenizer's last token.
        "config.json": {
            "model_type": "llama",
            "vocab_size": tokenizer.get_vocab_size() - 1,
            "eos_token_id": 2,
        },
        "generation_config.json": {"temperature": 0.6, "top_p": 0.9, "top_k": None, "eos_token_id": [2, 7]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
