"""What a model family must say: how to read its config, and where its checkpoints keep each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from workers.models.config import Config
from workers.models.spec import ModelSpec


@dataclass(frozen=True)
class Source:
    """Where one role's weight and bias are stored."""

    module: str
    """The name before `.weight` and `.bias`, with `{layer}` for the layer's number."""
    transposed: bool = False
    """Stored as [inputs, outputs]."""
    fused: tuple[str, ...] = ()
    """The roles whose outputs share this tensor, in order."""


@dataclass(frozen=True)
class Family:
    read_spec: Callable[[Config], ModelSpec]
    prefix: str
    """Precedes the names in a checkpoint that was saved with its output head."""
    sources: Mapping[str, Source]
