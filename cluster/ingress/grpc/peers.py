"""Holds gRPC to the address that HTTP listens on. Serve opens its gRPC ports on every interface, and without TLS."""

import ipaddress
import socket
from urllib.parse import unquote

from lockstep.cluster.ingress.addresses import Address, resolve
from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.errors import ApiError


class PeerCheck:
    """Serve's Python proxy passes on its caller's address. HAProxy follows the host itself, and calls from loopback."""

    def __init__(self, config: IngressConfig) -> None:
        self._host, self._addresses, self._has_tls = config.host, resolve(config.host), config.has_tls

    def check(self, peer: str) -> None:
        """Raise `ApiError` for a caller that may not be served. `peer` is like `ipv6:%5B::1%5D:50000`."""
        caller = ipaddress.ip_address(unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]"))
        if caller.is_loopback:
            return
        if self._has_tls:
            message = "This server has TLS, which its gRPC port lacks, so gRPC answers only callers on loopback."
            raise _forbidden(f"{message} Call through a proxy on the server's machine that ends TLS.")
        if not any(_faces(address, caller) for address in self._addresses):
            raise _forbidden(f"This server listens on {self._host}, not for {caller}. To serve it, change --host.")


def _faces(own: Address, caller: Address) -> bool:
    """gRPC does not say which address was called, so this asks which one the replies would leave from."""
    if own.is_unspecified or own.is_loopback:
        return own.is_unspecified
    with socket.socket(socket.AF_INET if caller.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((str(caller), 9))  # It only chooses a route, and sends nothing.
        except OSError:
            return False
        return ipaddress.ip_address(probe.getsockname()[0]) == own


def _forbidden(message: str) -> ApiError:
    return ApiError(message, status=403, code="address_not_allowed")
