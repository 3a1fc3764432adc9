"""Serves the description. It is built when first asked for, on a thread, so that no start waits for it."""

import asyncio
from collections.abc import Collection
from functools import cache

import orjson
from fastapi import FastAPI, Response

from lockstep.cluster.ingress.http.monitoring import PAGE_HEADERS
from lockstep.cluster.ingress.http.openapi.page import draw_page
from lockstep.cluster.ingress.http.openapi.spec import build_spec

DOCS_PATH = "/docs"


def add_description_routes(app: FastAPI, prefix: str, open_paths: Collection[str] | None) -> None:
    @cache
    def spec() -> bytes:
        return orjson.dumps(build_spec(app.version, prefix=prefix, open_paths=open_paths))

    @app.get("/openapi.json")
    async def describe() -> Response:
        return Response(await asyncio.to_thread(spec), media_type="application/json")

    @app.api_route(DOCS_PATH, methods=["GET", "HEAD"])
    async def docs() -> Response:
        return Response(await asyncio.to_thread(_page), headers=PAGE_HEADERS, media_type="text/html")


@cache
def _page() -> bytes:
    """It says nothing of this server, not even its version, so it needs no key."""
    return draw_page(build_spec(""))
