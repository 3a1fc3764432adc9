"""Serving under a path prefix, whether or not the proxy in front strips it."""

from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class StripRootPath:
    """The outermost ASGI middleware: the key check, the log and the routes all see one path, with no prefix."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root_path = app, as_prefix(root_path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path: str = scope["path"]
        for prefix in (scope.get("root_path", ""), self._root_path):  # The first is Serve's `route_prefix`.
            if f"{path}/".startswith(f"{prefix}/"):
                path = path.removeprefix(prefix)
        if path:
            await self._app({**scope, "path": path, "root_path": ""}, receive, send)
        else:
            # The status page's addresses are relative, so they need the slash.
            await RedirectResponse(f"./{quote(scope['path'].rpartition('/')[2])}/")(scope, receive, send)


def as_prefix(root_path: str) -> str:
    """Return "/llm" for "llm", "/llm" or "/llm/", and "" for no prefix."""
    return f"/{root_path.strip('/')}".rstrip("/")
