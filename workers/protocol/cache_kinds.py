"""The kinds of cache that a layer can keep. The engine asks a kind what it needs, and names none."""

from abc import ABC, abstractmethod

from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.wire import message


class CacheKind(ABC):
    """Layers of equal kinds can share a block table."""

    __slots__ = ()

    @property
    @abstractmethod
    def can_rewind(self) -> bool:
        """Whether a position that has been computed can be computed again, after a rejected draft token for one."""

    @property
    @abstractmethod
    def keeps_all_blocks(self) -> bool:
        """Whether `first_block_needed` is always 0."""

    @abstractmethod
    def first_block_needed(self, position: int, block_size: int) -> int:
        """Return the index of the first block that the token at `position` reads.

        Earlier blocks are freed. A prefix can be reused if the blocks from this one on are cached.
        """

    @abstractmethod
    def peak_blocks(self, tokens: int, block_size: int, step_tokens: int) -> int:
        """Count the most blocks that a sequence holds at once on its way to `tokens`, at `step_tokens` a step."""


@message
class PagedKv(CacheKind):
    """Keys and values, a block of tokens at a time."""

    window: int | None = None
    """How many tokens a token attends to, itself included; None for all."""

    @property
    def can_rewind(self) -> bool:
        return True

    @property
    def keeps_all_blocks(self) -> bool:
        return self.window is None

    def first_block_needed(self, position: int, block_size: int) -> int:
        return 0 if self.window is None else max(0, position - self.window + 1) // block_size

    def peak_blocks(self, tokens: int, block_size: int, step_tokens: int) -> int:
        whole = blocks_for(tokens, block_size)
        return whole if self.window is None else min(whole, blocks_for(self.window + step_tokens - 2, block_size) + 1)
