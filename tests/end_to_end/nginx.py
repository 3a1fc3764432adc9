"""Real nginx, with the configuration that the docs give."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests import programs
from tests.server import Client, free_port, wait_for

CONFIGURATION = Path(__file__).parents[2] / "deploy" / "nginx.conf"
READ_TIMEOUT_S = 12


@contextmanager
def nginx_before(url, folder):
    """Only the ports and the read timeout are changed."""
    port, text = free_port(), CONFIGURATION.read_text()
    changes = {":8000": f":{httpx.URL(url).port}", ":8080": f":{port}", " 600s": f" {READ_TIMEOUT_S}s"}
    for old, new in changes.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    paths = "".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths}\n{text}}}"
    (folder / "nginx.conf").write_text(main)
    with subprocess.Popen([programs.require("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            client = Client(f"http://127.0.0.1:{port}")
            wait_for(lambda: client.status("/health"), "nginx")
            yield client
        finally:
            process.kill()
