"""An HTTP server on loopback that answers as a test tells it to, and the command run against it."""

import contextlib
import json
import logging
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lockstep.deploy.commands.cli import main

HANG_UP = object()
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold red]x[/nothing] :smile:"
ESCAPES_SHOWN = r"\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold red]x[/nothing] :smile:"


def api_error(status, message="no", code=None):
    return status, {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


class StandIn(ThreadingHTTPServer):
    """`routes` maps a path to its answer, or to a function from the request's body to one.

    An answer is `HANG_UP` or (status, content, optional headers). Content is JSON, text, or an iterator of bytes.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes = {"/v1/models": (200, {"data": [{"id": "model"}, {"id": "alias"}]})}
        self.key = None
        self.bodies = []

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def log_message(self, *_):
        pass

    def _answer(self, body):
        answer = self.server.routes.get(self.path, api_error(404))
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            answer = api_error(401)
        elif body is not None:
            self.server.bodies.append(body)
        answer = answer(body) if callable(answer) else answer
        if answer is HANG_UP:
            self.close_connection = True
            return
        status, content, headers = (*answer, {})[:3]
        content = json.dumps(content) if isinstance(content, dict) else content
        if isinstance(content, str):
            headers, content = headers | {"content-length": len(content.encode())}, [content.encode()]
        else:
            headers = headers | {"connection": "close"}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in content:
            self.wfile.write(chunk)


@pytest.fixture
def server():
    with StandIn() as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=[0.005], daemon=True).start()
        yield stand_in
        stand_in.shutdown()


@pytest.fixture
def lockstep(capsys, monkeypatch):
    """Return a function that runs the command in this process, and gives its status, output and messages."""
    for name in ("LOCKSTEP_API_KEY", "VLLM_API_KEY", "RAY_ADDRESS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    logger = logging.getLogger("lockstep")
    level = logger.level
    logger.setLevel(logging.INFO)

    def run(*arguments):
        monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
        status = main([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    yield run
    logger.setLevel(level)


@contextlib.contextmanager
def spawn(*arguments, **options):
    command = [sys.executable, "-m", "lockstep", *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
