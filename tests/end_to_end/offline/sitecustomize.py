"""On the path of every Python process of a test server. It stops any attempt to leave loopback, and records it."""

import ipaddress
import os
import sys


def is_local(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("", "localhost")
    return address.is_loopback or address.is_unspecified or host in os.environ.get("OWN_HOSTS", "").split()


def audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host or ""
    if not is_local(host):
        with open(os.environ["OUTSIDE_CONTACTS"], "a") as record:  # noqa: PTH123
            record.write(f"{sys.argv[0]}: {event} {host}\n")
        raise OSError(f"{host} is outside this machine")


sys.addaudithook(audit)

if "UNINSTALLED" in os.environ:  # Undo the editable install, as on a node that has only the dependencies.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "lockstep" not in getattr(finder, "__module__", "")]
