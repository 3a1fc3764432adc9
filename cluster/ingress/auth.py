"""API keys: every request needs one, unless its path is listed as open."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.ingress.errors import ApiError
from cluster.ingress.openai.responses import error_response


class RequireApiKey:
    """ASGI middleware. It stands before routing, so a new route is closed until it is listed."""

    def __init__(self, app: ASGIApp, keys: list[str], open_paths: set[str]) -> None:
        self._app, self._open_paths = app, open_paths
        # Digests are all of one length, so the time that a comparison takes hides a key's length too.
        self._digests = [hashlib.sha256(key.strip().encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_open(scope) or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send the header `Authorization: Bearer <key>`."
        await error_response(ApiError(message, status=401, code="invalid_api_key"))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return scheme.lower() == b"bearer" and any(matches)

    def _is_open(self, scope: Scope) -> bool:
        return scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths
