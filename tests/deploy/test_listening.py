"""What is checked of ports, TLS files and a running Serve before anything starts."""

import logging
import socket

import pytest
from ray.serve.config import HTTPOptions, gRPCOptions

from lockstep.cluster.ingress.grpc import SERVICER_FUNCTIONS
from lockstep.deploy.config.settings import make_settings
from lockstep.deploy.errors import SettingsError
from lockstep.deploy.runtime import listening
from lockstep.deploy.runtime.local_ray import free_ports, listening_environment
from tests.certificates import write_certificate


def settings(**values):
    return make_settings({"model": "m", **values})


@pytest.fixture
def files(tmp_path, monkeypatch):
    certificate, key = write_certificate(tmp_path)
    write_certificate(tmp_path, "other")
    write_certificate(tmp_path, "locked", b"password")
    (tmp_path / "both.pem").write_bytes((certificate.read_bytes() + key.read_bytes()).replace(b"\n", b"\r\n"))
    (tmp_path / "cut.crt").write_bytes(certificate.read_bytes()[:200])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("certificate", "key"), [("server.crt", "server.key"), ("both.pem", None)])
def test_serve_gets_both_files_by_their_full_paths(files, certificate, key):
    options = listening.serve_options(listening.resolve_tls(settings(ssl_certfile=certificate, ssl_keyfile=key)))
    http = HTTPOptions(**options["http_options"])
    assert (http.ssl_certfile, http.ssl_keyfile) == (str(files / certificate), str(files / (key or certificate)))


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        (None, "server.key", "--ssl-keyfile needs --ssl-certfile"),
        ("", None, "--ssl-certfile: cannot read"),
        ("nope.crt", "server.key", "--ssl-certfile: cannot read .*nope.crt: No such file"),
        ("server.crt", "nope.key", "--ssl-keyfile: cannot read .*nope.key"),
        ("server.key", "server.crt", "server.key holds no PEM certificate"),
        ("server.crt", None, "holds no PEM private key: pass --ssl-keyfile"),
        ("server.crt", "other.key", "other.key is not that of the first certificate"),
        ("locked.crt", "locked.key", "has a password"),
        ("cut.crt", "server.key", "OpenSSL refuses the certificate in .*cut.crt"),
    ],
)
def test_bad_tls_files_are_named(files, certificate, key, message):
    with pytest.raises(SettingsError, match=message):
        listening.resolve_tls(settings(ssl_certfile=certificate, ssl_keyfile=key))


def test_tls_is_refused_when_haproxy_was_asked_for():
    with pytest.raises(SettingsError, match="HAProxy mode, which has no TLS"):
        listening_environment(settings(ssl_certfile="a"), {"RAY_SERVE_ENABLE_HA_PROXY": "1"})


def test_grpc_is_off_without_a_port():
    assert listening.serve_options(settings())["grpc_options"] is None


def test_a_busy_grpc_port_or_the_http_one_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(SettingsError, match="change --grpc-port"):
        listening.check_ports(settings(port=free_ports(1)[0], grpc_port=busy.getsockname()[1]))
    with pytest.raises(SettingsError, match="both 8000"):
        listening.check_grpc(settings(grpc_port=8000))


def test_the_log_says_whom_tls_keeps_from_grpc(monkeypatch, caplog):
    monkeypatch.setattr(listening, "logger", logging.getLogger(__name__))
    listening.check_grpc(settings(grpc_port=9000, host="0.0.0.0", ssl_certfile="a"))
    (message,) = caplog.messages
    assert message == "gRPC on port 9000 is not encrypted, so it answers only callers on loopback"


@pytest.mark.parametrize(
    ("running", "asked", "remedy"),
    [
        ({"host": "0.0.0.0"}, {}, "pass --host 0.0.0.0 --port 8000"),
        ({}, {"ssl_certfile": "/a"}, "speaks plain HTTP"),
        ({"ssl_keyfile": "/k", "ssl_certfile": "/a"}, {}, "pass --ssl-certfile /a --ssl-keyfile /k"),
        ({"ssl_keyfile": "/k", "ssl_certfile": "/a"}, {"ssl_certfile": "/b"}, "not with /b"),
    ],
)
def test_a_running_serve_with_other_http_options_is_refused(running, asked, remedy):
    options = HTTPOptions(**{"host": "127.0.0.1"} | running)
    listening.check_same_http(options, settings(**running))
    with pytest.raises(SettingsError, match=remedy):
        listening.check_same_http(options, settings(**asked))


@pytest.mark.parametrize(
    ("functions", "matching", "asked", "remedy"),
    [
        ([], None, 9000, "leave out --grpc-port"),
        (["another.add_Servicer"], None, 9000, "leave out --grpc-port"),
        (SERVICER_FUNCTIONS, 9000, 9001, "pass --grpc-port 9000"),
        (SERVICER_FUNCTIONS, 9000, None, "pass --grpc-port 9000"),
    ],
)
def test_a_running_serve_with_other_grpc_options_is_refused(functions, matching, asked, remedy):
    options = gRPCOptions(port=9000, grpc_servicer_functions=functions)
    listening.check_same_grpc(options, settings(grpc_port=matching))
    with pytest.raises(SettingsError, match=remedy):
        listening.check_same_grpc(options, settings(grpc_port=asked))
