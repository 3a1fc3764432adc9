"""The routes that an operator watches: `/metrics`, and the status page with its `/stats`."""

import asyncio
from importlib.resources import files

from fastapi import FastAPI, Response

from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.http.sending import json_response
from lockstep.cluster.metrics import exposition
from lockstep.cluster.router.interface import TokenSource

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/page/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "api", "dom", "tiles", "groups", "chat")
    },
}
"""They are the same on every server and say nothing about this one, so they need no key."""

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser refuses to parse a string as markup.
)
PAGE_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def add_monitoring_routes(app: FastAPI, config: IngressConfig, source: TokenSource) -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        groups = await source.read_metrics()
        # This takes milliseconds for each group, which streams would feel.
        text = await asyncio.to_thread(exposition.as_text, groups, config.metrics_prefix, config.served_model_names[0])
        return Response(text, media_type=exposition.CONTENT_TYPE)

    @app.get("/stats")
    async def stats() -> Response:
        return json_response(exposition.as_json(await source.read_metrics()))

    for path, (name, media_type) in PAGE_FILES.items():
        _add_file(app, path, (files("lockstep.cluster.ingress") / "page" / name).read_bytes(), media_type)


def _add_file(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    @app.api_route(path, methods=["GET", "HEAD"])
    async def page_file() -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)
