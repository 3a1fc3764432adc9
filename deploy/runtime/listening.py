"""Where and how Serve listens: the HTTP port, its TLS, and the gRPC port. This does not import Ray."""

import logging
import socket
import ssl
from pathlib import Path
from typing import Any, NoReturn

from lockstep.cluster.ingress.grpc import SERVICER_FUNCTIONS
from lockstep.deploy.config.settings import LOOPBACK, Settings, flag_of
from lockstep.deploy.errors import SettingsError

logger = logging.getLogger("lockstep")

HAPROXY_HAS_NO_TLS = (
    "--ssl-certfile cannot be used in Serve's HAProxy mode, which has no TLS: "
    "start Ray without RAY_SERVE_ENABLE_HA_PROXY=1, or end TLS in a proxy in front"
)


def resolve_tls(settings: Settings) -> Settings:
    """Return `settings` with both files named in full, once OpenSSL has taken them."""
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile is not None:
            raise SettingsError("--ssl-keyfile needs --ssl-certfile, or the port would not speak TLS")
        return settings
    certificate = _find_pem("ssl_certfile", settings.ssl_certfile, "CERTIFICATE")
    if settings.ssl_keyfile is None:
        key = _find_pem("ssl_certfile", settings.ssl_certfile, "PRIVATE KEY", "pass --ssl-keyfile")
    else:
        key = _find_pem("ssl_keyfile", settings.ssl_keyfile, "PRIVATE KEY")

    def refuse_to_prompt() -> NoReturn:
        raise SettingsError(f"the key in {key} has a password: remove it with `openssl pkey`")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SettingsError(f"the key in {key} is not that of the first certificate in {certificate}") from None
        reason = (error.reason or "damaged PEM").replace("_", " ").lower()
        raise SettingsError(f"OpenSSL refuses the certificate in {certificate} or the key in {key}: {reason}") from None
    return settings.model_copy(update={"ssl_certfile": certificate, "ssl_keyfile": key})


def _find_pem(field: str, name: str, label: str, remedy: str = "check the name, or convert it to PEM") -> str:
    path = Path(name).expanduser().absolute()  # Serve's proxy has another home and another working folder.
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SettingsError(f"{flag_of(field)}: cannot read {path}: {error.strerror}") from None
    if f"{label}-----".encode() not in data:
        raise SettingsError(f"{flag_of(field)}: {path} holds no PEM {label.lower()}: {remedy}")
    return str(path)


def check_ports(settings: Settings) -> None:
    """HAProxy would share a busy port without a word."""
    _check_port(settings.host, settings.port, "--host or --port")
    if settings.grpc_port is not None:
        _check_port("0.0.0.0", settings.grpc_port, "--grpc-port")


def _check_port(host: str, port: int, flags: str) -> None:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((str(address[0]), port), family=family).close()
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}:{port} ({error.strerror}): change {flags}") from None


def check_grpc(settings: Settings) -> None:
    """Check the port, and say whom `--ssl-certfile` keeps from it."""
    if settings.grpc_port is None:
        return
    if settings.grpc_port == settings.port:
        raise SettingsError(f"--grpc-port and --port are both {settings.port}: change one")
    if settings.ssl_certfile:
        logger.warning("gRPC on port %d is not encrypted, so it answers only callers on loopback", settings.grpc_port)


def serve_options(settings: Settings) -> dict[str, Any]:
    """Return arguments for `serve.start`. The root path is the application's, which answers with and without it."""
    http = settings.model_dump(include={"host", "port", "ssl_keyfile", "ssl_certfile"}, exclude_none=True)
    grpc = {"port": settings.grpc_port, "grpc_servicer_functions": SERVICER_FUNCTIONS}
    return {
        "proxy_location": "HeadOnly" if settings.host in LOOPBACK else "EveryNode",
        "http_options": http,
        "grpc_options": None if settings.grpc_port is None else grpc,
    }


def describe_address(settings: Settings) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"{'https' if settings.ssl_certfile else 'http'}://{host}:{settings.port}"
    return url if settings.grpc_port is None else f"{url} and gRPC port {settings.grpc_port}"


def check_same_http(running: Any, settings: Settings) -> None:
    """A Serve that is already running keeps its own `HTTPOptions`, which may be more public than those asked for."""
    host, port = running.host, running.port
    if port != settings.port or (host != settings.host and not {host, settings.host} <= LOOPBACK):
        theirs, ours = f"listens on {host}:{port}", f"on {settings.host}:{settings.port}"
        raise _mismatch(theirs, ours, f"pass --host {host} --port {port}")
    if running.ssl_certfile is None and settings.ssl_certfile is not None:
        raise _mismatch("speaks plain HTTP", "TLS", "leave out --ssl-certfile")
    if running.ssl_certfile != settings.ssl_certfile:
        remedy = f"pass --ssl-certfile {running.ssl_certfile} --ssl-keyfile {running.ssl_keyfile}"
        ours = f"with {settings.ssl_certfile}" if settings.ssl_certfile else "plain HTTP"
        raise _mismatch(f"speaks TLS with {running.ssl_certfile}", ours, remedy)


def check_same_grpc(running: Any, settings: Settings) -> None:
    """It keeps its `gRPCOptions` too: it would open a port that nobody asked for, or not the one that was."""
    port = running.port if set(SERVICER_FUNCTIONS) <= set(running.grpc_servicer_functions) else None
    if port != settings.grpc_port:
        theirs = "runs without Lockstep's gRPC" if port is None else f"has Lockstep's gRPC on port {port}"
        ours = "without it" if settings.grpc_port is None else f"with it on port {settings.grpc_port}"
        raise _mismatch(theirs, ours, "leave out --grpc-port" if port is None else f"pass --grpc-port {port}")


def _mismatch(theirs: str, ours: str, remedy: str) -> SettingsError:
    return SettingsError(
        f"Ray Serve already {theirs} in this cluster, not {ours}: {remedy}, or run `serve shutdown` first"
    )
