"""What the address that the server listens on says about who may call it. Importing this is cheap."""

import ipaddress
import socket
from contextlib import suppress

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def resolve(host: str) -> list[Address]:
    """Return the addresses that a listener on `host` has. A name that this machine does not know has none."""
    with suppress(OSError, UnicodeError):
        return [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    return []


def listens_on_loopback(host: str) -> bool:
    return bool(addresses := resolve(host)) and all(address.is_loopback for address in addresses)


def is_loopback_name(name: str) -> bool:
    """Whether a URL's host is this machine whatever DNS says. No name is looked up: its owner chooses the answer."""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name.removesuffix(".").rpartition(".")[2] == "localhost"
