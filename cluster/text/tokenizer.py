"""A checkpoint's tokenizer. Its pipeline never changes once built, so threads may share it."""

import re
from typing import Any

import llguidance
import orjson
import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(
        self,
        *,
        pipeline: str,
        longest_token_chars: int,
        split_special_tokens: bool,
        named_tokens: dict[str, str],
        chat_template: str | None,
        tool_template: str | None = None,
    ) -> None:
        self.pipeline = tokenizers.Tokenizer.from_str(pipeline)
        self.pipeline.encode_special_tokens = split_special_tokens
        self.longest_token_chars = longest_token_chars
        self.named_tokens = named_tokens
        """The text of `bos_token`, `eos_token` and the like."""
        self.chat_template = chat_template
        self.tool_template = tool_template
        """The template named `tool_use`."""
        added = self.pipeline.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {one.content: id_ for id_, one in added.items()}
        self.special_tokens: dict[int, str] = {id_: one.content for id_, one in added.items() if one.special}
        self.anchor = self.encode("a", add_special_tokens=False)
        """Stands for earlier text: a SentencePiece decoder drops the leading space of whatever is first."""
        self._anchor_chars = len(self.pipeline.decode(self.anchor, skip_special_tokens=False))
        self._spellings: dict[int, tuple[str, bytes]] = {}
        self._for_grammars: dict[int, llguidance.LLTokenizer] = {}

    def named_token_id(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return None if text is None else self.pipeline.token_to_id(text)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that releases the GIL and skips the offsets.
        (encoding,) = self.pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoding.ids
        return tokens

    def decode_after_text(self, tokens: list[int]) -> str:
        """Return what `tokens` add to some text before them."""
        text: str = self.pipeline.decode(self.anchor + tokens, skip_special_tokens=False)
        return text[self._anchor_chars :]

    def spell(self, token: int) -> tuple[str, bytes]:
        """Return one token's name and bytes. Part of a character is named as OpenAI does: `bytes:\\xe2`."""
        if (spelling := self._spellings.get(token)) is None:
            raw = self._bytes_of(token)
            try:
                name = raw.decode()
            except UnicodeDecodeError:
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
            spelling = self._spellings[token] = name, raw
        return spelling

    def for_grammars(self, vocab_size: int) -> llguidance.LLTokenizer:
        """Return this tokenizer as llguidance needs it, with exactly the model's `vocab_size` tokens.

        The first call for a size holds the GIL for some tenths of a second, so make it before serving.
        """
        if vocab_size not in self._for_grammars:
            definition = self.pipeline.to_str()
            if self.pipeline.get_vocab_size() > vocab_size:
                definition = orjson.dumps(_cut_to(vocab_size, orjson.loads(definition))).decode()
            end = self.named_token_id("eos_token")
            end = end if end is not None and end < vocab_size else None
            self._for_grammars[vocab_size] = llguidance.LLTokenizer(definition, n_vocab=vocab_size, eos_token=end)
        return self._for_grammars[vocab_size]

    def _bytes_of(self, token: int) -> bytes:
        text = self.decode_after_text([token])
        if "\ufffd" in text and (piece := self.pipeline.id_to_token(token)):
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(char in _BYTE_OF_CHAR for char in piece):
                return bytes(_BYTE_OF_CHAR[char] for char in piece)
        return text.encode()


def _cut_to(vocab_size: int, definition: dict[str, Any]) -> dict[str, Any]:
    """Drop the tokens that the model lacks, so that a grammar never insists on one."""
    model = definition["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = model["vocab"][:vocab_size]
    else:
        kept = model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < vocab_size}
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if all(one in kept for one in (*pair, "".join(pair)))]
    return definition | {"added_tokens": [one for one in definition["added_tokens"] if one["id"] < vocab_size]}
