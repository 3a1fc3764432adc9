"""A prompt as a reply repeats it."""

from lockstep.cluster.ingress.job import Echo
from lockstep.cluster.text.detokenizer import Detokenizer
from lockstep.cluster.text.tokenizer import Tokenizer


def echo_of(given: str | list[int], tokens: list[int], tokenizer: Tokenizer, *, skip_special_tokens: bool) -> Echo:
    skip = isinstance(given, str) or skip_special_tokens
    detokenizer = Detokenizer(tokenizer, follows_text=False, skip_special_tokens=skip)
    pieces, offsets, offset = [], [], 0
    for token in tokens:
        piece = detokenizer.push(token)
        # Text is repeated as it came: with the special tokens that it spells, not those that were added.
        special = tokenizer.special_tokens.get(token)
        if special and isinstance(given, str) and given.startswith(special, offset):
            piece = special
        pieces.append(piece)
        offsets.append(offset)
        offset += len(piece)
    return Echo(given if isinstance(given, str) else "".join(pieces) + detokenizer.flush(), offsets)
