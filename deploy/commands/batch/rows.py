"""The rows of the output. This is a stored format: every later release must resume what this one wrote."""

import json
import re
from dataclasses import dataclass
from typing import Any

from lockstep.deploy.commands.batch.input_file import Line
from lockstep.deploy.commands.batch.origin import Fingerprint
from lockstep.deploy.commands.batch.request import CustomId

_OPENING = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([1-9][0-9]{0,17})_([0-9a-f]{16})")


@dataclass(frozen=True)
class Receipt:
    """What a row says of the line that it answers."""

    position: int
    digest: str
    is_error: bool
    fingerprint: Fingerprint | None
    model: str | None
    """As the reply names it."""


@dataclass(frozen=True)
class Row:
    line: Line
    custom_id: CustomId | None
    response: dict[str, Any] | None
    error: dict[str, str] | None
    fingerprint: Fingerprint | None = None
    """Of the server that answered, if one did."""

    def encode(self) -> bytes:
        """In ASCII, so that no reader finds a line break inside a row."""
        row_id = f"batch_req_{self.line.position}_{self.line.digest}"
        fields = {"id": row_id, "custom_id": self.custom_id, "response": self.response, "error": self.error}
        if self.fingerprint is not None:
            fields["fingerprint"] = self.fingerprint
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def read_receipt(data: bytes) -> Receipt | None:
    """Return None unless `data` is a whole row of ours."""
    try:
        fields = json.loads(data)
        match = _ID.fullmatch(fields["id"])
        is_error = fields["error"] is not None
        # A tool that has made a table of the rows gives a null for each field that only other rows have.
        given = (fields.get("fingerprint") or {}).items()
        fingerprint = {name: str(value) for name, value in given if value is not None}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return Receipt(int(match[1]), match[2], is_error, fingerprint or None, _model_of(fields)) if match else None


def _model_of(fields: dict[str, Any]) -> str | None:
    match fields:
        case {"response": {"body": {"model": str(model)}}}:
            return model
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
