"""API keys: every request needs one, unless its path is listed as open."""

import hashlib
import hmac
from collections.abc import Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.ingress.errors import ApiError
from cluster.ingress.sending import error_response


class ApiKeys:
    """The keys that a request may bring, over HTTP or gRPC. How long a check takes says nothing of them."""

    def __init__(self, keys: list[str]) -> None:
        # Digests are all of one length, so the time that a comparison takes hides a key's length too.
        self._digests = [hashlib.sha256(key.strip().encode()).digest() for key in keys]

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        """Raise `ApiError` unless a key is in OpenAI's header or in Anthropic's. Names are in lower case."""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        digests = [hashlib.sha256(key.strip()).digest() for key in offered]
        matches = [hmac.compare_digest(theirs, ours) for theirs in digests for ours in self._digests]
        if not any(matches):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer <key>`."
            raise ApiError(message, status=401, code="invalid_api_key")


class RequireApiKey:
    """ASGI middleware. It stands before routing, so a new route is closed until it is listed."""

    def __init__(self, app: ASGIApp, keys: list[str], open_paths: set[str]) -> None:
        self._app, self._keys, self._open_paths = app, ApiKeys(keys), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan" and scope["path"] not in self._open_paths:
                self._keys.check(dict(scope["headers"]))
        except ApiError as error:
            await error_response(error, scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)
