"""A fingerprint names the weights and settings that replies depend on. A client can insist on the one it saw."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from lockstep.cluster.ingress.errors import ApiError

HEADER = "x-lockstep-fingerprint"
CHANGED = "fingerprint_changed"


def digest_of(fingerprint: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(dict(fingerprint), sort_keys=True).encode()).hexdigest()[:16]


def require_fingerprint(wanted: str | None, served: Sequence[Mapping[str, str]]) -> None:
    """`wanted` is the request's header. A rolling update can put another model behind an address at any time."""
    if wanted is not None and wanted not in (digests := [*map(digest_of, served)]):
        ours = " or ".join(map(repr, digests))
        message = f"{HEADER} is {wanted[:32]!r}, but this server's is {ours}. Read /v1/models again."
        raise ApiError(message, status=412, code=CHANGED)
