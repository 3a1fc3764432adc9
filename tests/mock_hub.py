"""A Hugging Face hub on loopback with one repository, which fails as it is told to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, COMMIT = "someone/model", "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.faults = {}
        """For "commit", "tree" or a file's name, its next GETs' fate: a status and headers, "cut" or "stall"."""
        self.gated = False
        self.publishes_checksums = False
        self.gets = []
        self.stalled, self.released = threading.Event(), threading.Event()


@contextlib.contextmanager
def mock_hub(files):
    with MockHub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if f"/{NAME}/" not in f"{path}/":
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        what, body = self._find(path)
        if body is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        if hub.gated and what in hub.files:
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        fault = None
        if self.command == "GET":
            hub.gets.append(what)
            fault = hub.faults[what].pop(0) if hub.faults.get(what) else None
        if isinstance(fault, tuple):
            return self._send(*fault)
        return self._send(200, {"ETag": f'"{_oid(body)}"', "X-Repo-Commit": COMMIT}, body, fault)

    do_HEAD = do_GET

    def _find(self, path):
        files = self.server.files
        if "/resolve/" in path:
            name = path.partition(f"/resolve/{COMMIT}/")[2]
            return name, files.get(name)
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": _oid(body)} for name, body in files.items()
            ]
            for entry in tree if self.server.publishes_checksums else ():
                checksum = hashlib.sha256(files[entry["path"]]).hexdigest()
                entry["lfs"] = {"oid": checksum, "size": entry["size"], "pointerSize": 134}
            return "tree", json.dumps(tree).encode()
        return "commit", json.dumps({"id": NAME, "sha": COMMIT}).encode()

    def _send(self, status, headers, body=b"", fault=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if fault == "stall":
                self.server.stalled.set()
                self.server.released.wait()
            if fault != "cut":
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


def _oid(body):
    return hashlib.sha1(body).hexdigest()
