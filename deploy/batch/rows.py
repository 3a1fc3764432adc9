"""The rows of the output. This is a stored format: every later release must resume what this one wrote."""

import json
import re
from dataclasses import dataclass
from typing import Any

from deploy.batch.input_file import Line
from deploy.batch.request import CustomId

_OPENING = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([1-9][0-9]{0,17})_([0-9a-f]{16})")


@dataclass(frozen=True)
class Receipt:
    """What a row says of the line that it answers."""

    position: int
    digest: str
    is_error: bool


@dataclass(frozen=True)
class Row:
    line: Line
    custom_id: CustomId | None
    response: dict[str, Any] | None
    error: dict[str, str] | None

    def encode(self) -> bytes:
        """In ASCII, so that no reader finds a line break inside a row."""
        row_id = f"batch_req_{self.line.position}_{self.line.digest}"
        fields = {"id": row_id, "custom_id": self.custom_id, "response": self.response, "error": self.error}
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def read_receipt(data: bytes) -> Receipt | None:
    """Return None unless `data` is a whole row of ours."""
    try:
        fields = json.loads(data)
        match = _ID.fullmatch(fields["id"])
        return Receipt(int(match[1]), match[2], fields["error"] is not None) if match else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def is_torn_row(data: bytes) -> bool:
    """Whether a write that was cut short could have left this. A power cut can leave zeros too."""
    if data.endswith(b"\n") or not _OPENING.startswith(data.rstrip(b"\0")[: len(_OPENING)]):
        return False
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return True
    return False
