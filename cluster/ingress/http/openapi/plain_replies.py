"""The shapes of errors, and of the replies that generate nothing.

Replies are built as dictionaries, for speed. These classes only describe them, and tests hold the two together.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from lockstep.cluster.protocol.messages import GroupStatus


class Shape(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)


class ErrorDetail(Shape):
    message: str
    type: str
    param: str | None
    """The field at fault."""
    code: str | None


class Error(Shape):
    error: ErrorDetail


class AnthropicError(Error):
    type: Literal["error"]


class ModelCard(Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    """The effective context."""
    fingerprint: dict[str, str]
    """The weights and settings that replies depend on."""


class ModelList(Shape):
    object: Literal["list"]
    data: list[ModelCard]


class Tokens(Shape):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None
    """Each token as the vocabulary writes it, with `return_token_strs`."""


class Detokenized(Shape):
    prompt: str


class TokenCount(Shape):
    input_tokens: int


class Health(Shape):
    status: Literal["ok"]


class Version(Shape):
    version: str


class Cluster(Shape):
    groups: list[GroupStatus]
    ingress: dict[str, Any]
    """The state of the ingress that answered."""


class Stats(Shape):
    bounds: dict[str, list[float]]
    """Each histogram's buckets."""
    groups: dict[str, dict[str, Any]]
