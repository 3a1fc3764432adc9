"""A fingerprint names the weights and settings that replies depend on. A client can insist on the one it saw."""

import hashlib
import json
from collections.abc import Mapping

from lockstep.cluster.ingress.errors import ApiError

HEADER = "x-lockstep-fingerprint"
CHANGED = "fingerprint_changed"


def digest_of(fingerprint: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(dict(fingerprint), sort_keys=True).encode()).hexdigest()[:16]


def require_fingerprint(headers: Mapping[str, str], fingerprint: Mapping[str, str]) -> None:
    """A rolling update can put another model behind an address between any two requests."""
    if (wanted := headers.get(HEADER)) is not None and wanted != (served := digest_of(fingerprint)):
        message = f"{HEADER} is {wanted[:32]!r}, but this server's is {served!r}. Read /v1/models again."
        raise ApiError(message, status=412, code=CHANGED)
