"""An ingress as one replica of a Serve deployment."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import serve

from cluster.directory import RayDirectory
from cluster.ingress.app import create_app
from cluster.ingress.config import IngressConfig
from cluster.logs import configure_logging
from cluster.router.router import Router, RouterConfig
from workers.loading.hub import ModelSource, fetch_description


class IngressActor:
    async def __init__(  # type: ignore[misc]  # Serve awaits it.
        self,
        config: IngressConfig,
        router: RouterConfig,
        model: ModelSource,
        tokenizer: ModelSource,
        _: object,
    ) -> None:
        """The last argument is Serve's handle to the controllers. Passing it is what deploys them."""
        configure_logging()
        self._router = Router(router, RayDirectory(serve.get_replica_context().app_name))
        self._router.start()

        def build() -> Callable[..., Any]:
            # The folders in `config` are the builder's. This node may keep the hub's files elsewhere.
            folders: tuple[Path, Path] = fetch_description(model), fetch_description(tokenizer)
            here = replace(config, model_folder=folders[0], tokenizer_folder=folders[1])
            return create_app(here, self._router, proxy_sends_id=True)

        self._app = await asyncio.to_thread(build)
        while not self._router.may_take_over:  # noqa: ASYNC110 (once, at start)
            await asyncio.sleep(0.05)

    def __serve_build_asgi_app__(self) -> Callable[..., Any]:
        return self._app

    async def wait_until_ready(self) -> None:
        while not self._router.ready:  # noqa: ASYNC110 (once, at start)
            await asyncio.sleep(0.05)

    async def drain(self, timeout_s: float) -> None:
        await self._router.drain(timeout_s)
