"""A program that prints, as JSON, the tokenizer that transformers builds from a folder.

`tokenizer.json` alone is not enough: transformers converts other formats, and rebuilds parts of the
pipeline from the tokenizer's class and `tokenizer_config.json`.
"""

import contextlib
import json
import sys
from typing import Any


def describe(folder: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SystemExit(f"{type(tokenizer).__name__} does not run on the tokenizers library.")
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    template = tokenizer.chat_template
    return {
        "pipeline": backend.to_str(),
        "longest_token_chars": max(map(len, backend.get_vocab())),
        "split_special_tokens": tokenizer.split_special_tokens,
        "named_tokens": tokenizer.special_tokens_map,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "tool_template": template.get("tool_use") if isinstance(template, dict) else None,
    }


if __name__ == "__main__":
    # A tokenizer needs no torch, but transformers would spend most of this program's time importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with contextlib.redirect_stdout(sys.stderr):
        description = describe(sys.argv[1])
    json.dump(description, sys.stdout)
