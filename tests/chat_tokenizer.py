"""A chat tokenizer that needs only distilgpt2 from the hub: GPT-2's pieces, with ChatML's control tokens."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

VOCAB_SIZE = 49_152
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
"""These have the ids 0, 1 and 2."""
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_chat_tokenizer(folder):
    """Write its files and return the folder. A `config.json` that is already there stays."""
    definition = json.loads(Path(hf_hub_download("distilbert/distilgpt2", "tokenizer.json")).read_bytes())
    model, (special,) = definition["model"], definition["added_tokens"]
    # Each piece after the 256 bytes is made by one merge, in the same order.
    pieces = sorted(model["vocab"], key=model["vocab"].get)[: VOCAB_SIZE - len(CONTROL_TOKENS)]
    model["merges"] = model["merges"][: len(pieces) - 256]
    model["vocab"] = {piece: token for token, piece in enumerate(CONTROL_TOKENS + pieces)}
    definition["added_tokens"] = [special | {"id": token, "content": text} for token, text in enumerate(CONTROL_TOKENS)]
    named = dict(zip(["unk_token", "bos_token", "eos_token"], CONTROL_TOKENS, strict=True))
    files = {
        "tokenizer.json": definition,
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "chat_template": TEMPLATE, **named},
        "config.json": {"model_type": "llama", "vocab_size": VOCAB_SIZE, "eos_token_id": 2},
    }
    for name, content in files.items():
        if not (folder / name).exists():
            (folder / name).write_text(json.dumps(content))
    return folder
