"""Serves the files of web pages, under a policy that lets them load nothing from another server."""

from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import FastAPI, Response

OWN_FILES = files("lockstep.cluster.ingress") / "page"

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors")),
)


def page_headers(*more_policy: str) -> dict[str, str]:
    return {
        "content-security-policy": "; ".join((*_POLICY, *more_policy)),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }


def add_file(app: FastAPI, path: str, file: Traversable, media_type: str, headers: dict[str, str]) -> None:
    content = file.read_bytes()

    @app.api_route(path, methods=["GET", "HEAD"])
    async def page_file() -> Response:
        return Response(content, headers=headers, media_type=media_type)
