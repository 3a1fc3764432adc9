"""What a server's /v1/models tells of the model that will answer."""

from dataclasses import dataclass

import httpx

from lockstep.cluster.ingress.fingerprint import digest_of
from lockstep.deploy.commands.batch.origin import Fingerprint
from lockstep.deploy.commands.clients.server import Server


@dataclass(frozen=True)
class Listing:
    names: list[str]
    chosen: str
    """For lines that name no model."""
    fingerprint: Fingerprint
    """For the rows."""
    digest: str | None
    """Of the server's own fingerprint, if it gives one."""


def read_listing(server: Server, response: httpx.Response, wanted: str | None) -> Listing:
    names = server.read_models(response)
    chosen = server.choose_model(names, wanted)
    card = response.json()["data"][names.index(chosen)]
    if isinstance(given := card.get("fingerprint"), dict) and "weights" in given:
        own = {name: str(value) for name, value in given.items()}
        return Listing(names, chosen, {"model": chosen} | own, digest_of(own))
    # vLLM gives the model's folder or hub name as `root`.
    general = {name: str(card[name]) for name in ("root", "max_model_len") if card.get(name) is not None}
    return Listing(names, chosen, {"model": chosen} | general, None)
