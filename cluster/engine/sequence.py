"""A request while an engine has it: the tokens, which are the truth, and how far the KV cache has caught up."""

import hashlib
from array import array
from dataclasses import dataclass

from lockstep.cluster.engine.speculation.ngram import NgramProposer
from lockstep.cluster.protocol.request import FinishReason, Output, Request, RequestError
from lockstep.workers.protocol.sampling import Logprobs


class Sequence:
    """What outlives any preemption or failure."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.id = request.id
        self.tokens = list(request.tokens)
        self.next_position = request.first_position
        """Of the next token to report. It is below `len(tokens)` only while the prompt is being scored."""
        self.end = request.prompt_len + request.max_tokens
        self.cached_tokens: int | None = None
        self.has_grammar = request.grammar is not None and request.max_tokens > 0
        self.mask: bytes | None = None
        """The tokens that its grammar allows after `tokens`, once that is known."""
        self.long_rope = False
        """Whether its cache is computed with longrope's long factors."""
        self._stop_ids = frozenset(request.stop_token_ids)
        self._hashes: list[bytes] = []

    def choose_rope(self, rope_switch: int | None) -> None:
        """Choose by its length, as the ranks will when it is admitted. It must not be running."""
        if rope_switch is not None and len(self.tokens) > rope_switch and not self.long_rope:
            self.long_rope, self._hashes = True, []

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Name a full block by the salt, the RoPE factors and every token up to its end. The name cannot be forged."""
        while (done := len(self._hashes)) <= index:
            parent = self._hashes[-1] if done else self._root_hash()
            tokens = array("i", self.tokens[done * block_size : (done + 1) * block_size])
            self._hashes.append(hashlib.sha256(b"next" + parent + tokens.tobytes()).digest())
        return self._hashes[index]

    def accept(self, tokens: list[int], logprobs: list[Logprobs] | None) -> Output:
        """Take a step's scored and sampled tokens, up to the one that ends the sequence."""
        position = self.next_position
        # Nearly always it is one new token that ends nothing.
        if position == len(self.tokens) < self.end - 1 and len(tokens) == 1 and tokens[0] not in self._stop_ids:
            self.tokens += tokens
            self.next_position, self.mask = position + 1, None
            return Output(self.id, position, tokens, logprobs, None, None, self.cached_tokens or 0)
        reason: FinishReason | None = None
        for token in tokens:
            if self.next_position == len(self.tokens):
                self.tokens.append(token)
                self.mask = None
                reason = "stop" if token in self._stop_ids else None
            self.next_position += 1
            if reason is None and self.next_position == self.end:
                reason = "length"
            if reason is not None:
                count = self.next_position - position
                tokens, logprobs = tokens[:count], logprobs and logprobs[:count]
                break
        return Output(self.id, position, tokens, logprobs, reason, None, self.cached_tokens or 0)

    def refuse(self, error: RequestError) -> Output:
        return Output(self.id, self.next_position, [], error=error)

    def _root_hash(self) -> bytes:
        return hashlib.sha256((b"long" if self.long_rope else b"salt") + self.request.cache_salt.encode()).digest()


@dataclass(eq=False, slots=True)
class RunningSequence:
    """A running sequence's slot and blocks. It ends at a finish, a preemption or the end of the epoch."""

    sequence: Sequence
    slot: int
    end: int
    """The sequence's own, or as far as this epoch's KV cache or longrope's short factors could take it."""
    tables: list[list[int]]
    """For each cache group. All are of one length, and hold the null block behind their windows."""
    known: int
    """Tokens that the ranks will hold when the steps in flight are done."""
    planned: int = 0
    """Tokens that will have been computed by then."""
    reused: int = 0
    """Tokens that came from the prefix cache."""
    room: int = 0
    """Tokens that `tables` reach to."""
    settled: int = 0
    """Full blocks whose step has committed."""
    steps_in_flight: int = 0
    ended: bool = False
    withdrawn: bool = False
    """Its mask was late, so its token in the oldest step in flight means nothing."""
    needs_mask_first: bool = False
    """No step should count on its next mask: that is its first, or is late already."""
    guesser: NgramProposer | None = None

    @property
    def backlog(self) -> int:
        """Count the tokens that could be computed now. A sequence's last token never needs to be."""
        known = self.known - 1 if self.needs_mask_first and self.sequence.mask is None else self.known
        return (known if known < self.end else self.end - 1) - self.planned
