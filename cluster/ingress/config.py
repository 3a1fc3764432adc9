"""The settings of an ingress. Importing this is cheap."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

KEY_SOURCES = "a file that `api-key-file` names, or LOCKSTEP_API_KEY, on every node"
LOST_KEY = (
    f"the running server has an API key, and this update has none: put the key in {KEY_SOURCES}, "
    "or set `allow-keyless: true` to open the server"
)


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


@dataclass(frozen=True, kw_only=True)
class IngressConfig:
    served_model_names: list[str]
    """A request may name any of these. Replies carry the first."""
    tokenizer_folder: Path
    model_folder: Path
    """Holds `config.json`, and perhaps `generation_config.json`."""
    vocab_size: int
    """The model's, which can differ from the tokenizer's either way."""
    fingerprint: dict[str, str] = field(default_factory=dict)
    """The weights and settings that replies depend on."""
    chat_template: str | None = None
    """The text of a template to use instead of the tokenizer's."""
    enable_auto_tool_choice: bool = True
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    generation_config: str = "auto"
    """Where sampling defaults come from: "auto" (the checkpoint), "vllm" (neutral values) or a folder."""
    seed: int | None = None
    """Seeds the drawing of seeds for requests that bring none."""
    api_keys: Sequence[str | bytes] = field(default_factory=list, repr=False)
    """Each key as text, or its `key_digest`. Ray stores this configuration, so it is given only digests."""
    allow_keyless: bool = False
    """Whether it may replace an ingress that has a key, if it has none."""
    host: str = "127.0.0.1"
    """The address that HTTP listens on."""
    has_tls: bool = False
    root_path: str = ""
    allowed_origins: list[str] = field(default_factory=list)
    """Pages of other origins are refused."""
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    allow_credentials: bool = False
    public_metrics: bool = False
    """Whether `/metrics` is open without a key."""
    metrics_prefix: str = "lockstep:"
    log_requests: bool = True
    max_body_bytes: int = 32 * 2**20
    max_json_depth: int = 128
    max_json_items: int = 2**18
    max_messages: int = 2**14
    max_sequences_per_request: int = 2048
    max_prompt_tokens_per_request: int = 2**21
    """Counts each prompt once for each choice. One whole context is allowed however low this is."""
    keep_alive_s: float = 10.0
    """A stream that is silent for this long gets a comment, so that no proxy cuts it."""

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys):
            raise ValueError("An API key is blank, which would let anyone in. Give it a value or remove it.")
