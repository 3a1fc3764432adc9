"""A server without a key says so, and never takes the place of one with a key by accident. This does not import Ray."""

import logging
from typing import Any

from lockstep.cluster.ingress.addresses import listens_on_loopback
from lockstep.cluster.ingress.config import KEY_SOURCES, LOST_KEY, IngressConfig
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError

logger = logging.getLogger("lockstep")


def warn_if_open(settings: Settings, host: str | None) -> None:
    """`host` is None where Serve has yet to be told."""
    if not settings.api_key and (host is None or not listens_on_loopback(host)):
        logger.warning(
            "there is no API key, so the server is open to anyone who can reach %s: set LOCKSTEP_API_KEY or "
            "--api-key-file",
            "Serve's port" if host is None else f"it on {host}",
        )


def refuse_key_in_arguments(values: dict[str, Any]) -> None:
    """Serve logs a builder's arguments before it calls the builder, and shows them in `serve config`."""
    if "api_key" in values:
        raise SettingsError(
            f"`api-key` cannot be in `args`, which Ray logs and shows: put a new key in {KEY_SOURCES}. "
            "Ray's logs may hold this one already"
        )
    if values.get("api_key_file", "") is None:
        raise SettingsError("`args` leaves `api-key-file` blank: give it a value, or remove the line")


def refuse_lost_key(settings: Settings, deployed: list[IngressConfig]) -> None:
    """A new ingress would refuse too, but only once Serve had begun to replace the groups."""
    if not settings.api_key and not settings.allow_keyless and any(config.api_keys for config in deployed):
        raise SettingsError(LOST_KEY)
